"""A sink's `mask`: each value of a column becomes a keyed hash or a constant."""

import hmac
from collections.abc import Callable
from dataclasses import replace

from pumphouse.changes import NULL, UNCHANGED, Batch, Chunk, Row, row_of, values_of
from pumphouse.errors import Blocked
from pumphouse.names import ColumnPattern
from pumphouse.secrets import Secrets
from pumphouse.specs import Constant, SinkSpec
from pumphouse.tables import CatalogEntry, Column, Table
from pumphouse_workers.transforms.computed_columns import computed_from, narrowed, narrower

MIN_KEY_BYTES = 16
_Mask = Callable[[bytes], bytes]


class Masks:
    """Shapes are masked first and rows last, since a delivery asks the source for plain keys."""

    def __init__(self, spec: SinkSpec, secrets: Secrets) -> None:
        self._spec = spec
        self._key = secrets.fill(spec.mask_key).encode()
        if "hash" in spec.mask.values() and len(self._key) < MIN_KEY_BYTES:
            raise Blocked(
                "bad_option",
                f"mask_key is shorter than {MIN_KEY_BYTES} bytes, so its hashes could be guessed.",
                "Make one with: openssl rand -hex 32",
                recheck=True,
            )
        self._rules = [(ColumnPattern(rule), how) for rule, how in spec.mask.items()]
        self._shapes: dict[str, tuple[Table, Table]] = {}
        self._narrowed: dict[str, tuple[Table, Table]] = {}

    def shapes(self, batch: Batch) -> Batch:
        if not self._rules:
            return batch
        batch = narrowed(batch, self._narrow)
        catalog, chunk = batch.catalog, batch.chunk
        return replace(
            batch,
            tables={number: self.shape(table) for number, table in batch.tables.items()},
            catalog=catalog and catalog.altered(map(self._entry, catalog.entries)),
            chunk=chunk and replace(chunk, table=self.shape(chunk.table)),
        )

    def rows(self, batch: Batch) -> Batch:
        """For a batch that has been through `shapes`."""
        if not self._rules:
            return batch
        maskers = {number: self._masker(table) for number, table in batch.tables.items()}
        return batch.with_rows({number: each for number, each in maskers.items() if each})

    def chunk_rows(self, chunk: Chunk) -> Chunk:
        masker = self._masker(chunk.table)
        return chunk.with_rows(masker) if masker else chunk

    def remaining(self, chunk: Chunk) -> Chunk:
        """Mask rows that went through earlier masks, without masking any value twice."""
        narrow = self._narrow(chunk.table)
        chunk = replace(chunk.with_rows(narrower(chunk.table, narrow)), table=narrow)
        table = self.shape(narrow)
        unmasked = tuple(
            replace(column, masked=column.masked and not was.masked)
            for column, was in zip(table.columns, chunk.table.columns, strict=True)
        )
        masked = self.chunk_rows(replace(chunk, table=replace(table, columns=unmasked)))
        return replace(masked, table=table)

    def shape(self, table: Table) -> Table:
        """A masked column is text. What is computed from one is left out."""
        known = self._shapes.get(table.qualified)
        if known is None or known[0] is not table:
            masked = self._masked(self._narrow(table)) if self._spec.takes(table) else table
            known = self._shapes[table.qualified] = (table, masked)
        return known[1]

    def _narrow(self, table: Table) -> Table:
        """Return the table without the columns in its rows that are computed from masked ones."""
        known = self._narrowed.get(table.qualified)
        if known is None or not (table is known[0] or table is known[1]):
            masked = [each.name for each in table.columns if self._how(table, each)]
            computed = computed_from(table, masked) if self._spec.takes(table) else []
            known = (table, table.without(computed) if computed else table)
            self._narrowed[table.qualified] = known
        return known[1]

    def _masked(self, table: Table) -> Table:
        columns = tuple(self._column(table, column) for column in table.columns)
        hidden = [each.name for each in columns if each.masked] + [
            each.name for each in table.generated or () if self._how(table, Column(each.name, ""))
        ]
        return replace(table, columns=columns, generated=table.generated_without(hidden))

    def _column(self, table: Table, column: Column) -> Column:
        how = self._how(table, column)
        if how is None:
            return column
        if isinstance(how, Constant) and column.name in table.key_names:
            raise Blocked(
                "key_masked",
                f"A constant would give every row of {table.qualified} the same {column.name}.",
                'Mask that column with "hash".',
            )
        old = column.old_value
        old = None if old is None else self._mask(how)(old.encode()).decode()
        return replace(
            column, type="text", default=None, collation=None, old_value=old, masked=True
        )

    def _entry(self, entry: CatalogEntry) -> CatalogEntry:
        """Each mask is a part of the lineage, so any change to one has the table copied again."""
        table = self.shape(entry.table)
        parts = [
            f"mask {table.columns[at].id} {self._hash(mask(b'')).decode()[:16]}"
            for at, mask in self._masks(table)
        ]
        lineage = replace(entry.lineage, parts=(*entry.lineage.parts, *parts))
        return replace(entry, table=table, lineage=lineage)

    def _masker(self, table: Table) -> Callable[[Row], Row] | None:
        masks = self._masks(table)

        def masked(row: Row) -> Row:
            values = values_of(row)
            for at, mask in masks:
                if values[at] not in (NULL, UNCHANGED):
                    values[at] = mask(values[at])
            return row_of(values)

        return masked if masks else None

    def _masks(self, table: Table) -> list[tuple[int, _Mask]]:
        return [
            (at, self._mask(how))
            for at, column in enumerate(table.columns)
            if column.masked and (how := self._how(table, column))
        ]

    def _how(self, table: Table, column: Column) -> str | Constant | None:
        """The first rule in the file that applies."""
        for pattern, how in self._rules:
            if pattern.written in column.rules or pattern.takes(table, column.name):
                return how
        return None

    def _mask(self, how: str | Constant) -> _Mask:
        if isinstance(how, Constant):
            text = how.constant.encode()
            return lambda _: text
        return self._hash

    def _hash(self, value: bytes) -> bytes:
        return hmac.digest(self._key, value, "sha256").hex().encode()
