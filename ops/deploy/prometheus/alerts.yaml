# For the metrics of `pumphouse serve`, which also cover partitions that have no owner.
groups:
  - name: pumphouse
    rules:
      - alert: PumphouseBlocked
        expr: pumphouse_pipeline_health{health="blocked"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pipeline }} is blocked, and its source keeps its log."
          next: "pumphouse status {{ $labels.pipeline }}"

      - alert: PumphouseRetrying
        expr: pumphouse_partition_state{state=~"retrying|unowned"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.partition }} has made no progress for 5 minutes."
          next: "pumphouse status {{ $labels.pipeline }}"

      - alert: PumphouseLagging
        expr: max by (job, pipeline) (pumphouse_lag_seconds) > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pipeline }} is more than 5 minutes behind."
          next: "pumphouse status {{ $labels.pipeline }}"

      - alert: PumphouseSinkDetached
        # The next alert covers a sink that takes changes, but too slowly.
        expr: pumphouse_sink_detached == 1 unless pumphouse_sink_catching_up == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Sink {{ $labels.sink }} of {{ $labels.pipeline }} is detached, and is not catching up."
          next: "pumphouse status {{ $labels.pipeline }}"

      - alert: PumphouseSinkFallingBehind
        # The trend is that of the last seconds, so one good moment must not restart the wait.
        expr: avg_over_time(pumphouse_sink_falling_behind[10m]) > 0.5 and pumphouse_sink_detached == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Sink {{ $labels.sink }} of {{ $labels.pipeline }} is slower than the source, so it cannot rejoin."
          next: "pumphouse status {{ $labels.pipeline }}"

      - alert: PumphouseLogAboutToBeDropped
        expr: pumphouse_retention_left_seconds < 3600
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Within an hour, the source drops log that {{ $labels.pipeline }} needs."
          next: "pumphouse status {{ $labels.pipeline }}"

      - alert: PumphouseLogGrowing
        # A change of owner leaves the size unknown for a moment, which must not restart the wait.
        expr: last_over_time(pumphouse_retained_bytes[1m]) > 10e9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The source keeps more than 10 GB of log for {{ $labels.pipeline }}."
          next: "pumphouse status {{ $labels.pipeline }}"

      - alert: PumphouseLogUnmeasured
        expr: pumphouse_log_measured == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Nobody measures the source's log for {{ $labels.pipeline }}, so it may be growing."
          next: "pumphouse status {{ $labels.pipeline }}"

      - alert: PumphouseDeadLetters
        expr: pumphouse_dead_letters > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.partition }} has dead letters."
          next: "pumphouse dead-letters list {{ $labels.pipeline }}"

      - alert: PumphouseOwnerFlapping
        expr: delta(pumphouse_epoch[15m]) > 20
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.partition }} keeps changing its owner."
          next: "pumphouse history {{ $labels.pipeline }}"

      - alert: PumphouseRedisDown
        expr: pumphouse_redis_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The home Redis does not answer."
          next: "pumphouse group list"

      - alert: PumphousePipelinesGone
        expr: pumphouse_pipelines == 0 and max_over_time(pumphouse_pipelines[1d]) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Redis has lost every pipeline, and the sources keep their logs."
          next: "pumphouse apply FILE"

      - alert: PumphouseNotScraped
        expr: absent(pumphouse_redis_up)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "No metrics arrive, so no other alert can fire."
          next: "pumphouse serve"
