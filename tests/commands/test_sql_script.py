"""SQL with control characters in its names is printed without them, and does the same."""

import pytest

from pumphouse_ops.cli.sql_script import printable_sql
from tests.sources.test_mysql import new_server

NAME = "a\x1b[2J\n;--\\ é\u202e"


def test_postgres_takes_names_and_literals(rig):
    table = f'"{NAME}"'
    insert = f"do $$ begin insert into {table} values ('{NAME}'); end $$;"
    sql = f"-- It's one.\ncreate table {table} (t text);\n{insert}"
    script = printable_sql(sql, "postgres")
    assert [each.isprintable() for each in script.split("\n")] == [True] * 3
    rig.source.psql(script)
    assert rig.source.value(f"select t from {table}") == NAME


def test_mariadb_takes_names():
    script = printable_sql(f"create database d;\ncreate table d.`{NAME}` (n int);", "mysql")
    assert script.startswith("create database d;\n") and script.replace("\n", "", 1).isprintable()
    with new_server("mariadb") as server, server.connect() as link, link.cursor() as cursor:
        for statement in filter(str.strip, script.split(";")):
            cursor.execute(statement)
        cursor.execute("show tables from d")
        assert cursor.fetchall() == ((NAME,),)


@pytest.mark.parametrize("dialect", ["sqlserver", "oracle", "theirs"])
def test_other_dialects_print_no_control_character(dialect):
    plain = "exec one;\nexec two;"
    assert printable_sql(plain, dialect) == plain
    script = printable_sql(f"exec it N'{NAME}';", dialect)
    assert script.removesuffix("\n/").isprintable()
