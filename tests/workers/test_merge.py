"""Merged changes, and chunks that raced them, must come to what the source came to."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from pumphouse.changes import (
    DELETE,
    INSERT,
    NULL,
    PATCH,
    TRUNCATE,
    UNCHANGED,
    UPDATE,
    Batch,
    Chunk,
    key_getter,
    patched,
    row_of,
)
from pumphouse.progress import Checkpoint
from pumphouse_workers.delivery.table_tracker import TableTracker
from pumphouse_workers.sources.chunk_merge import absorb
from pumphouse_workers.tables.compaction import NetEffect, NetRows
from tests.support.samples import ITEMS, at, catalog

key_of = key_getter(ITEMS)
KEYS = [b"%d" % number for number in range(8)]


def play(random, rows, count, truncating=True):
    """Changes `rows` as an application would, and returns what the log would say."""
    changes = []
    for _ in range(count):
        key, fresh = random.choice(KEYS), b"%d" % random.randrange(10**6)
        free = [each for each in KEYS if each not in rows]
        if truncating and random.random() < 0.02:
            rows.clear()
            changes.append((TRUNCATE, 0, 0, b"", b""))
        elif key not in rows:
            rows[key] = row_of([key, fresh, fresh])
            changes.append((INSERT, 0, 0, b"", rows[key]))
        elif random.random() < 0.2:
            del rows[key]
            changes.append((DELETE, 0, 0, row_of([key, NULL, NULL]), b""))
        else:
            new_key = random.choice(free) if free and random.random() < 0.5 else key
            new = row_of([new_key, *random.choices([fresh, UNCHANGED], k=2)])
            rows[new_key] = patched(rows.pop(key), new)
            old = b"" if new_key == key else row_of([key, NULL, NULL])
            changes.append((PATCH if UNCHANGED in new else UPDATE, 0, 0, old, new))
    return changes


def apply(rows, changes, strict):
    net = NetEffect(ITEMS, changes)
    if net.truncated:
        rows.clear()
    patches = {
        key: patched(rows[key_of(origin)], row)
        for key, (origin, row) in net.patches.items()
        if strict or key_of(origin) in rows
    }
    for key in net.deletes:
        rows.pop(key, None)
    if strict:
        assert not net.inserts.keys() & rows.keys()
    rows.update(patches | net.upserts | net.inserts)


@settings(max_examples=500)
@given(st.randoms(use_true_random=True))
def test_the_net_effect_equals_the_changes(random):
    source = {}
    play(random, source, 10)
    sink = dict(source)
    apply(sink, play(random, source, random.randrange(30)), strict=True)
    assert sink == source


@settings(max_examples=1000)
@given(st.randoms(use_true_random=True))
def test_a_copy_in_chunks_ends_equal_whatever_races_it(random):
    source, sink, tracker = {}, {}, TableTracker(Checkpoint())
    play(random, source, 12, truncating=False)
    tracker.take_catalog(catalog(), catalog().entries, at(1))
    name = ITEMS.qualified

    def stream(truncating):
        changes = play(random, source, random.randrange(4), truncating)
        tracker.track_keys_to_reread(Batch(at(1), at(2), {0: ITEMS}, [(at(1), 0, 0, changes)]))
        apply(sink, changes, strict=False)
        return changes

    while name in tracker.copying and not tracker.finish_copy(name):
        copy = tracker.copying[name]
        if copy.cursor is None:
            keys, end = [key for key in source if (key.decode(),) in copy.keys_to_reread], None
            gone = [
                row_of([key.encode(), NULL, NULL])
                for (key,) in copy.keys_to_reread
                if key.encode() not in source
            ]
        else:
            keys = sorted(key for key in source if key.decode() > copy.cursor)[:2]
            end, gone = keys[-1].decode() if len(keys) == 2 else None, []
        chunk = Chunk(ITEMS, copy.id, copy.cursor, end, [source[key] for key in keys], removed=gone)
        chunk = absorb(chunk, stream(truncating=False))
        assert tracker.wants(chunk)
        assert all(source[key_of(row)] == row for row in chunk.rows)
        assert not any(key_of(row) in source for row in chunk.removed)
        sink.update({key_of(row): row for row in chunk.rows})
        tracker.take_chunk(chunk)
        stream(truncating=True)
    assert sink == source


@given(
    st.lists(
        st.tuples(st.booleans(), st.sampled_from([row_of([each]) for each in (b"a", NULL, b"")]))
    )
)
def test_rows_with_no_key_are_counted(steps):
    changes = [(INSERT, 0, 0, b"", row) if add else (DELETE, 0, 0, row, b"") for add, row in steps]
    net = NetRows(changes)
    added, removed = (Counter(row for add, row in steps if add == want) for want in (True, False))
    assert (Counter(net.added), Counter(net.removed)) == (added - removed, removed - added)
