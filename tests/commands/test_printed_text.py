"""No command prints a secret, and other people's text stays text."""

import re

import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

from pumphouse import BadInput, Transient
from pumphouse.config import pipeline_file
from pumphouse.secrets import redact

SECRET = "hunter2"


def variables_of(exported):
    return set(re.findall(r"\$\{inline:(\w+)\}", exported))


def test_export_hides_a_written_password_and_applies_once_it_is_given(rig):
    rig.source.run("create table t (id int primary key)")
    rig.apply()
    passwords = {
        "SHOP_SOURCE_PASSWORD": rig.source.server.password,
        "SHOP_REPLICA_PASSWORD": rig.sink.server.password,
    }
    done = rig.cli("export")
    printed = done.stdout + done.stderr + rig.cli("export", "--json").stdout
    assert not any(each in printed for each in passwords.values())
    assert all(name in done.stderr for name in passwords)
    rig.file.write_text(done.stdout)
    assert "SHOP_SOURCE_PASSWORD is not set" in rig.cli("apply", rig.file, expect=2).stderr
    assert "shop: unchanged" in rig.cli("apply", rig.file, **passwords).stdout


def with_sink(sink):
    source = {"url": "postgresql://app@db/shop", "tables": ["t"]}
    return {"pipelines": {"p": {"source": source, "sinks": {"s": sink}}}}


HOOK, KAFKA = {"url": "https://hooks.example"}, {"url": "kafka://broker:9092"}


@pytest.mark.parametrize(
    ("content", "secret"),
    [
        (with_sink({"url": "postgresql://app:hunter2@db:5432/x?sslmode=require"}), SECRET),
        (with_sink({"url": "postgresql://app:hunter2%40%2F@db/x"}), "hunter2@/"),
        (with_sink({"url": "postgresql://app:hunter2${MORE}@db/x"}), SECRET),
        (with_sink({"url": "postgresql://db/x?user=app&password=hunter2"}), SECRET),
        (with_sink({"url": "redis://:hunter2@cache"}), SECRET),
        (with_sink({"url": "mysql://a:hunter2@b@db/x"}), "mysql://a:hunter2@b@db/x"),
        (with_sink({"url": "mssql://db;password=hunter2"}), "mssql://db;password=hunter2"),
        (with_sink({"url": "https://hooks.example/T0/hunter2"}), "T0/hunter2"),
        (with_sink({"url": "https://hooks.example?hunter2"}), SECRET),
        (with_sink({"url": "https://hunter2:@hooks.example"}), SECRET),
        (with_sink({"url": "${HOOK}/hunter2", "type": "webhook"}), "${HOOK}/hunter2"),
        (with_sink(HOOK | {"store": "postgresql://app:hunter2@db/x"}), SECRET),
        (with_sink(HOOK | {"secret": "whsec_hunter2"}), "whsec_hunter2"),
        (with_sink(HOOK | {"headers": {"X-Any": SECRET, "Authorization": "Bearer ${T}"}}), SECRET),
        (with_sink(HOOK | {"mask": {"t.c": "hash"}, "mask_key": SECRET}), SECRET),
        (
            with_sink(KAFKA | {"config": {"sasl": {"password": SECRET, "mechanism": "PLAIN"}}}),
            SECRET,
        ),
        (with_sink({"url": "theirs://host", "logins": [{"word": SECRET}], "size": 5}), SECRET),
        ({"runtimes": {"r": {"token": SECRET}}}, SECRET),
        (
            {"connectors": {"c": {"url": "http://c", "config": {"x": SECRET, "tasks.max": 1}}}},
            SECRET,
        ),
    ],
)
def test_every_written_secret_is_exported_as_a_variable(content, secret, tmp_path, monkeypatch):
    path = tmp_path / "file.toml"
    path.write_text(tomli_w.dumps(content))
    original = pipeline_file.load(path)
    exported = pipeline_file.dump(original)
    assert SECRET not in exported
    (variable,) = variables_of(exported)
    path.write_text(exported)
    with pytest.raises(BadInput, match=f"{variable} is not set"):
        pipeline_file.load(path)
    monkeypatch.setenv(variable, secret)
    assert pipeline_file.load(path) == original


@given(st.text(":/?#@;&=%[]{} ,a1", max_size=6), st.text(":/?#@;&=%[]{} ,a1", max_size=6))
def test_no_punctuation_in_a_password_lets_part_of_it_out(before, after):
    for scheme in ("postgresql", "https"):
        url = f"{scheme}://app:{before}{SECRET}{after}@db/x"
        file = pipeline_file.File.model_validate(with_sink({"url": url}))
        assert SECRET not in pipeline_file.dump(file) + redact(url)


@pytest.mark.parametrize(
    "url", ["sqlserver://db;password=hunter2", "https://h/a@hunter2", "theirs://host/hunter2"]
)
def test_status_shows_no_secret_of_a_url(url):
    assert SECRET not in redact(url)


def test_an_error_that_quotes_a_connection_string_loses_its_password():
    error = Transient("x", "It refused postgresql://app:hunter2@db and Server=db;Pwd={a;hunter2}.")
    assert SECRET not in str(error) + error.cause and "app" in error.cause


NAME = 'a\x1b[2J\n  Next: "b" \\ \'c\u202e'


def test_check_prints_sql_that_runs_for_a_name_with_control_characters(rig):
    table = '"' + NAME.replace('"', '""') + '"'
    rig.source.run(f"create unlogged table {table} (id int primary key)")
    path = rig.write()
    script = rig.cli("check", path, "--sql", expect=1).stdout
    refusals = rig.cli("check", path, expect=1).stderr + rig.cli("apply", path, expect=1).stderr
    for line in (script + refusals).split("\n"):
        assert line.isprintable() and not line.strip().startswith("Next:")
    rig.source.psql(script)
    rig.cli("check", path)
