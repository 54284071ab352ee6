import io.debezium.embedded.Connect;
import io.debezium.engine.ChangeEvent;
import io.debezium.engine.DebeziumEngine;
import java.util.Properties;
import java.util.concurrent.CountDownLatch;
import org.apache.kafka.connect.source.SourceRecord;

/** Drains a backlog into nothing, after a warm-up, and prints the seconds from its first record. */
public class Drain {
  public static void main(String[] arguments) throws Exception {
    long changes = Long.parseLong(arguments[1]);
    drain(arguments[0], "warm_up", changes / 4);
    System.out.println(drain(arguments[0], "measured", changes));
    System.exit(0);
  }

  static double drain(String port, String slot, long changes) throws Exception {
    Properties settings = new Properties();
    String[] pairs = {
      "name", slot,
      "connector.class", "io.debezium.connector.postgresql.PostgresConnector",
      "offset.storage", "org.apache.kafka.connect.storage.MemoryOffsetBackingStore",
      "database.hostname", "127.0.0.1",
      "database.port", port,
      "database.user", "postgres",
      "database.password", System.getenv("PGPASSWORD"),
      "database.dbname", "postgres",
      "topic.prefix", slot,
      "plugin.name", "pgoutput",
      "slot.name", slot,
      "publication.name", "peers",
      "publication.autocreate.mode", "disabled",
      "snapshot.mode", "no_data",
      "tombstones.on.delete", "false",
      "max.batch.size", "8192",
      "max.queue.size", "32768",
      "poll.interval.ms", "2",
      "record.processing.threads", "1",
    };
    for (int i = 0; i < pairs.length; i += 2) settings.setProperty(pairs[i], pairs[i + 1]);

    long[] seen = {0}, nanos = {0, 0};
    CountDownLatch done = new CountDownLatch(1);
    DebeziumEngine<ChangeEvent<SourceRecord, SourceRecord>> engine =
        DebeziumEngine.create(Connect.class)
            .using(settings)
            .using((success, message, error) -> {
              if (done.getCount() == 0) return;
              System.err.println(message);
              System.exit(1);
            })
            .notifying((records, committer) -> {
              if (seen[0] == 0) nanos[0] = System.nanoTime();
              seen[0] += records.size();
              committer.markBatchFinished();
              if (seen[0] >= changes && done.getCount() > 0) {
                nanos[1] = System.nanoTime();
                done.countDown();
              }
            })
            .build();
    new Thread(engine).start();
    done.await();
    engine.close();
    return (nanos[1] - nanos[0]) / 1e9;
  }
}
