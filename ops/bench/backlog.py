"""The backlog that every contender drains."""

from dataclasses import dataclass

import psycopg

TABLE = """
create table orders (id bigint primary key, customer int, status text, amount numeric(12, 2),
                     note text, paid boolean, created timestamptz)
"""
_CHECKSUM = "select count(*), sum(hashtextextended(o::text, 0)) from orders o"

# Of every ten transactions, six insert, three update and one deletes.
_WRITE = """
do $$ declare n bigint; first bigint; begin
  set synchronous_commit = off;
  for n in 0 .. {transactions} * 6 / 10 - 1 loop
    insert into orders select g, g % 9973, 'new', g % 100000 / 100.0, {note}, false, now()
    from generate_series(n * {rows} + 1, (n + 1) * {rows}) g;
    commit;
  end loop;
  for n in 0 .. {transactions} * 3 / 10 - 1 loop
    first := {first_updated};
    update orders set status = 'paid', paid = true, amount = amount + 1
    where id between first + 1 and first + {rows};
    commit;
  end loop;
  for n in 0 .. {transactions} / 10 - 1 loop
    first := ({transactions} * 5 / 10 + n) * {rows};
    delete from orders where id between first + 1 and first + {rows};
    commit;
  end loop;
end $$
"""
#: The last transaction. Once a sink has this row, it has them all.
_LAST = "insert into orders (id) values (0)"
ARRIVED = "select exists (select from orders where id = 0)"


@dataclass(frozen=True)
class Backlog:
    changes: int = 1_000_000
    rows_per_transaction: int = 100

    def write(self, url: str) -> None:
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute(
                _WRITE.format(
                    transactions=self.changes // self.rows_per_transaction,
                    rows=self.rows_per_transaction,
                    note="md5(g::text)",
                    first_updated=f"n * {self.rows_per_transaction}",
                )
            )
            connection.execute(_LAST)
            connection.execute("vacuum analyze orders")
            connection.execute("checkpoint")


def checksum(url: str) -> object:
    with psycopg.connect(url) as connection:
        return connection.execute(_CHECKSUM).fetchall()
