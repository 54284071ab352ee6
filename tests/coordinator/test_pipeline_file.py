import pytest

from pumphouse import BadInput, Blocked
from pumphouse.config import pipeline_file
from pumphouse.names import ColumnPattern, TablePattern
from pumphouse.secrets import Secrets, redact
from pumphouse.tables import Table

CLEAN = """
[pipelines.shop.source]
type = "postgres"
url = "postgresql://app:${PASSWORD}@db.example.com/shop"
tables = ["orders", "sales.*", 'public."Order Lines"']

[pipelines.shop.sinks.replica]
type = "postgres"
url = "${REPLICA_URL}"
"""


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "shop.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return pipeline_file.load(path).pipelines

    return load


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace('"postgres"', '"PostgreSQL"'),
        CLEAN.replace("url =", "URL =").replace("[pipelines", "[Pipelines"),
        CLEAN.replace('type = "postgres"\n', "", 1),
        CLEAN.replace('"orders"', '" orders "'),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(load, saved):
    assert load(saved) == load(CLEAN)


def test_a_dumped_file_loads_again(load):
    assert load(pipeline_file.dump(pipeline_file.File(pipelines=load(CLEAN)))) == load(CLEAN)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (
            CLEAN.replace("tables", "tabels"),
            "source.tabels is not a known key. Did you mean tables?",
        ),
        (CLEAN.replace(".sinks.", ".sink."), "Did you mean sinks?"),
        (CLEAN.replace("pipelines.", "pipeline."), "Did you mean pipelines?"),
        (CLEAN.replace('url = "${REPLICA_URL}"', ""), "sinks.replica.url is missing"),
        (CLEAN.replace('"${REPLICA_URL}"', "5"), "replica.url: Input should be a valid string"),
        (CLEAN.replace("tables = [", 'tables = "x" #'), "tables must be a list"),
        (CLEAN.replace('"orders"', '"a.b.c"'), "'a.b.c' is not a table name"),
        (CLEAN.replace(".shop.", '."a/b".'), "is not a valid name"),
        (CLEAN + 'URL = "x"', "given twice"),
        (CLEAN + "oops\n", "line 10"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("", "pipelines is missing"),
        ("a = " + "[" * 5000, "nested"),
        ("a" + ".a" * 500_000 + " = 1", "nested"),
        ("#" * 5_000_000, "larger than 4 MiB"),
    ],
    ids=range(15),
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(load, content, said):
    with pytest.raises(BadInput) as refused:
        load(content)
    assert "shop.toml" in str(refused.value)
    assert said in str(refused.value)


@pytest.mark.parametrize(
    ("written", "name", "matches"),
    [
        ("Orders", ("public", "orders"), True),
        ("Orders", ("public", "Orders"), False),
        ('"Sales Data"."a.""B"""', ("Sales Data", 'a."B"'), True),
        ("sales.*", ("sales", "Any Thing"), True),
        ("sales.*", ("public", "orders"), False),
        ('"*"', ("public", "orders"), False),
        ("log_*", ("public", "log_2026"), True),
        ("GRÖSSE", ("public", "grÖsse"), True),
    ],
)
def test_table_names_are_spelt_as_in_sql(written, name, matches):
    assert TablePattern(written).matches(*name) == matches


@pytest.mark.parametrize(
    ("rule", "table", "column", "matches"),
    [
        ("*.*.passwordHash", "user", "passwordHash", True),
        ("*.*.password", "user", "Password", True),
        ("User.password*", "User", "PasswordHash", True),
        ("user.größe", "USER", "GRÖßE", True),
        ('user."Password"', "user", "Password", True),
        ('user."Password"', "user", "password", False),
        ("user.password", "users", "password", False),
    ],
)
def test_a_column_rule_matches_in_any_case_unless_it_quotes_a_capital(rule, table, column, matches):
    assert ColumnPattern(rule).takes(Table("public", table, (), ()), column) == matches


def test_a_password_may_hold_any_character(monkeypatch, tmp_path):
    monkeypatch.setenv("HOST", "db:5432")
    (tmp_path / "pw").write_bytes(b"\xef\xbb\xbfp@ss/w%\r\n")
    resolved = Secrets(tmp_path).resolve("postgresql://app:${file:pw}@${HOST}/shop")
    assert resolved == "postgresql://app:p%40ss%2Fw%25@db:5432/shop"


@pytest.mark.parametrize("name", ["../outside", "{outside}", "..", ""])
def test_a_secret_is_read_from_the_named_folder_only(tmp_path, name):
    (tmp_path / "secrets").mkdir()
    (tmp_path / "outside").write_text("x")
    with pytest.raises(Blocked, match="plain file name"):
        Secrets(tmp_path / "secrets").resolve(
            f"${{file:{name.format(outside=tmp_path / 'outside')}}}"
        )


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://app:hunter2@db/shop",
        "postgresql://app:a@hunter2@db/shop",
        "postgresql://app:hunter2?x@db/shop",
        "postgresql://db/shop?password=hunter2",
        "host=db password=hunter2",
        "https://example.com/hooks/hunter2",
    ],
)
def test_a_redacted_url_has_no_password(url):
    assert "hunter2" not in redact(url)
