"""What `pause`, `check`, `apply` and `export` say of the limits on the source's log."""

import tomllib
from dataclasses import replace

import pytest

from pumphouse.secrets import Secrets
from pumphouse.specs import PipelineSpec
from pumphouse_ops.local.servers import Postgres
from pumphouse_ops.operations import pause_resume
from pumphouse_workers.sources.postgres import preflight
from tests.support.rig import eventually


@pytest.fixture
def shop(rig):
    rig.source.run("create table items (id int primary key)")
    return rig


def test_the_offered_limit_is_set_by_the_script_and_then_named_by_pause(make_rig):
    rig = make_rig(source=Postgres({"fsync": "off"}))
    rig.source.run("create table items (id int primary key)")
    rig.apply()
    said = rig.cli("pause", "shop").stdout
    assert "disk use grows" in said
    assert "has no max_retained" in said and "has no max_slot_wal_keep_size" in said

    rig.source.psql(rig.cli("check", rig.file, "--sql").stdout)
    eventually(lambda: rig.source.value("show max_slot_wal_keep_size") == "50GB")
    assert rig.cli("check", rig.file, "--sql").stdout == ""
    rig.apply(max_retained="20GB")
    said = rig.cli("pause", "shop", "--sink", "replica").stdout
    assert "for sink replica of shop" in said
    assert "max_retained (20GB)" in said and "max_slot_wal_keep_size (50GB)" in said

    rig.source.server.stop()
    said = rig.cli("pause", "shop").stdout
    assert "max_retained (20GB)" in said and "could not be asked" in said


def test_the_offered_limit_invalidates_no_slot():
    server = preflight.Server(170000, "logical", False, "app", "shop", True, 10, 1, True)
    (offer,) = preflight.offers(replace(server, most_retained_bytes=80 * 2**30))
    assert "'160GB'" in offer.sql


@pytest.mark.parametrize("left, text", [(3 * 86400, "within about 3 days"), (None, "unknown")])
def test_pause_says_when_a_source_with_no_slot_drops_its_log(cluster, left, text):
    end = {"url": "mysql://app@127.0.0.1/shop"}
    spec = PipelineSpec.model_validate({"source": end | {"tables": ["t"]}, "sinks": {"s": end}})
    cluster.admin.store("shop", "1", spec)
    found = cluster.admin.find("shop")
    found = replace(found, partitions=[replace(found.partitions[0], retention_left_seconds=left)])
    (said,) = pause_resume.pause_costs(found, None, Secrets())
    assert text in said and "needs a backfill" in said


def test_max_retained_is_compared_and_exported(shop):
    def exported():
        return tomllib.loads(shop.cli("export").stdout)["pipelines"]["shop"].get("max_retained")

    assert '+ max_retained = "1GB"' in shop.apply(max_retained="1GB").stdout
    assert '~ max_retained = "2GB"' in shop.apply("--dry-run", max_retained="2GB").stdout
    assert "max_retained" not in shop.apply("--dry-run", max_retained="1GB").stdout
    assert exported() == "1GB"
    assert "- max_retained" in shop.apply().stdout
    assert exported() is None


@pytest.mark.parametrize(
    "written, text",
    [
        ({"max_retained": "1GB"}, "source.max_retained is in the wrong section"),
        ({"url": ""}, "source.url is empty"),
    ],
)
def test_a_slip_in_the_source_section_is_named(rig, written, text):
    source = {"url": rig.source.url, "tables": ["items"]} | written
    file = rig.write(shop=rig.pipeline() | {"source": source})
    assert text in rig.cli("check", file, expect=2).stderr


def test_status_says_that_max_retained_does_not_limit_a_promotion_hold(shop):
    shop.apply(max_retained="1GB", require_promotion=True)
    assert "max_retained does not limit this hold" in shop.cli("status").stdout
