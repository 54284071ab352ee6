import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pumphouse import Blocked, positions
from pumphouse.changes import PATCH, Batch, Chunk
from pumphouse.coordination.keys import Partition, Service
from tests.support.samples import ITEMS, at, batch, catalog

parts = st.tuples(st.integers(0, 2**32 - 1), st.integers(0, 2**64 - 1), st.integers(0, 2**48 - 1))
rows = st.binary(min_size=1)


@given(parts, parts)
def test_positions_sort_as_their_parts_do(first, second):
    a, b = (
        positions.with_ordinal(positions.boundary(*each[:2]), each[2]) for each in (first, second)
    )
    assert (a < b, len(a)) == (first < second, len(b))
    assert (positions.era_of(a), positions.offset_of(a), positions.ordinal_of(a)) == first


@given(st.lists(rows, max_size=5))
def test_a_batch_survives_encoding(values):
    changes = tuple((PATCH, 3, ordinal, b"", row) for ordinal, row in enumerate(values, 1))
    original = Batch(
        at(1),
        at(2),
        {3: ITEMS},
        ((at(1), 9, 1234, changes),),
        catalog(),
        Chunk(ITEMS, "copy", "", None, tuple(values)),
    )
    assert Batch.decode(original.encode()) == original


def test_cutting_a_batch_drops_changes_by_position_and_their_schema_with_them():
    other = type(ITEMS)("public", "other", ITEMS.columns, ())
    first = (at(1), 1, 0, [(0, 0, 1, (), ()), (0, 1, 2, (), ()), (0, 1, 3, (), ())])
    second = (at(2), 2, 0, [(0, 1, 1, (), ())])
    rest = Batch(at(0), at(3), {0: ITEMS, 1: other}, [first, second]).beyond(at(1, 2))
    assert rest.after == at(1, 2)
    assert [(each[0], [change[2] for change in each[3]]) for each in rest.transactions] == [
        (at(1), [3]),
        (at(2), [1]),
    ]
    assert rest.tables == {1: other}


def test_an_unknown_format_is_refused_by_name():
    fields = msgpack.unpackb(batch(0, 1).encode()) | {"format": 99}
    with pytest.raises(Blocked, match="format version 99"):
        Batch.decode(msgpack.packb(fields))


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("shop/capture", "capture"),
        ("shop/delivery/copy", "delivery"),
        ("app.send/shard/3", "function"),
        ("shop:notify/shard/0", "function"),
        ("edge@runtime/shard/0", "runtime"),
        ("orders@connect/shard/0", "connector"),
    ],
)
def test_a_partition_knows_its_kind_and_keeps_its_stored_name(text, kind):
    partition = Partition.parse(text)
    assert (partition.kind, str(partition)) == (kind, text)
    assert str(Service.parse(partition.pipeline) or "shop") == partition.pipeline
