"""Parsing column types, and which types hold the values of which others."""

import json
import random
from decimal import Decimal
from itertools import product

import pytest

from pumphouse.column_types import ColumnType, holds
from pumphouse.tables import Column, Table, UserType
from pumphouse_workers.events.debezium_types import field_of


def domain(name, base):
    return UserType("public", name, "other", f"create domain public.{name} as {base}")


LABELS = (Column("sad", ""), Column("ok", ""))
TYPES = (
    UserType("public", "mood", "enum", "create type public.mood as enum ('sad', 'ok')", LABELS),
    domain("hundreds", "numeric(5,-2)"),
    domain("price", "public.hundreds"),
    domain("numbers", "integer[]"),
    domain("feeling", "public.mood"),
    domain('"flag(3)"', "bit(1)"),
)
TABLE = Table("public", "t", (), (), types=TYPES)


@pytest.mark.parametrize(
    ("spelling", "parsed"),
    [
        ("integer", ColumnType("integer")),
        ("numeric(5,-2)", ColumnType("numeric", 5, -2)),
        ("character varying(40)[]", ColumnType("character varying", 40, array=True)),
        ("integer[][]", ColumnType("integer", array=True)),
        ("time(0) with time zone", ColumnType("time with time zone", 0)),
        ("interval(3)", ColumnType("interval", 3)),
        ("interval year", ColumnType("interval", interval_fields="year")),
        ("interval day to second(3)", ColumnType("interval", 3, interval_fields="day to second")),
        ("bit varying(9)", ColumnType("bit varying", 9)),
        ('"char"[]', ColumnType('"char"', array=True)),
        ('public."a,b(1,2)"', ColumnType('public."a,b(1,2)"')),
        ('public."a[]"', ColumnType('public."a[]"')),
        ("public.geometry(Point,4326)", ColumnType("public.geometry(Point,4326)")),
    ],
)
def test_a_spelling_is_split_into_its_parts(spelling, parsed):
    assert ColumnType.parse(spelling) == parsed
    assert ColumnType.parse(spelling) is ColumnType.parse(spelling)


@pytest.mark.parametrize(
    ("spelling", "resolved"),
    [
        ("public.price", ColumnType("numeric", 5, -2)),
        ("public.price[]", ColumnType("numeric", 5, -2, array=True)),
        ("public.numbers", ColumnType("integer", array=True)),
        ("public.feeling[]", ColumnType("enum", array=True, labels=("sad", "ok"))),
        ('public."flag(3)"', ColumnType("bit", 1)),
        ("public.unknown", ColumnType("public.unknown")),
        ("public.numbers[]", ColumnType("text")),
        ("box[]", ColumnType("text")),
    ],
)
def test_values_are_read_by_the_type_beneath_any_domains(spelling, resolved):
    assert ColumnType.of(TABLE, spelling) == resolved


@pytest.mark.parametrize("spelling", ["interval", "interval day", "interval day to second(3)"])
def test_debezium_gives_every_interval_in_microseconds(spelling):
    field = field_of(ColumnType.of(TABLE, spelling))
    assert field.schema["name"] == "io.debezium.time.MicroDuration"
    assert json.loads(field.encode("2 days")) == 2 * 86_400 * 10**6


@pytest.mark.parametrize(
    ("wide", "narrow"),
    [
        ("bigint", "integer"),
        ("numeric(12,2)", "integer"),
        ("numeric", "numeric(10,2)"),
        ("numeric(12,3)", "numeric(10,2)"),
        ("numeric(7,0)", "numeric(5,-2)"),
        ("text", "character varying(4)"),
        ("text", "text[]"),
        ("character varying(40)[]", "character varying(4)[]"),
        ("bit varying(9)", "bit varying(4)"),
        ("timestamp without time zone", "timestamp(3) without time zone"),
        ("interval", "interval year to month"),
        ("interval(3)", "interval day to second(3)"),
        ("interval second(4)", "interval second(3)"),
    ],
)
def test_widening_goes_one_way(wide, narrow):
    assert holds(wide, narrow)
    assert not holds(narrow, wide)


@pytest.mark.parametrize(
    "pair",
    [
        ("timestamp(6) with time zone", "timestamp with time zone"),
        ("interval(6)", "interval"),
        ("integer[][]", "integer[]"),
    ],
)
def test_two_spellings_of_one_type_hold_each_other(pair):
    assert holds(*pair)
    assert holds(*reversed(pair))


@pytest.mark.parametrize(
    "pair",
    [
        ("numeric(10,3)", "numeric(10,2)"),
        ("numeric(10,-1)", "integer"),
        ("character(4)", "character(8)"),
        ("bit(4)", "bit(8)"),
        ("timestamp with time zone", "timestamp without time zone"),
        ("interval(3)", "interval day to second"),
        ("integer[]", "integer"),
        # These only begin like a built-in type.
        ("timeseries.vector(4)", "timeseries.vector(3)"),
        ('numerics."a"', 'numerics."a(1)"'),
    ],
)
def test_some_types_hold_neither_the_other(pair):
    assert not holds(*pair)
    assert not holds(*reversed(pair))


def random_type(rng):
    """Return a spelling, and the parts that it was made from."""
    size, scale = rng.randint(1, 6), rng.randint(-3, 3)
    time = rng.choice(["time", "timestamp"])
    zone = rng.choice(["with time zone", "without time zone"])
    fields = rng.choice(["second", "day to second"])
    sized = rng.choice(["character", "character varying", "bit", "bit varying", "interval"])
    plain = rng.choice(["smallint", "integer", "bigint", "numeric", "text", "interval", "date"])
    pieces = rng.choices(["(1)", "(2,3)", "[]", ",", " ", '""', "time"], k=3)
    quoted = rng.choice(["", "public.", "timeseries."]) + f'"{"".join(pieces)}"'
    spelling, parts = rng.choice(
        [
            (plain, {"name": plain}),
            (quoted, {"name": quoted}),
            (f"{sized}({size})", {"name": sized, "precision": size}),
            (f"numeric({size},{scale})", {"name": "numeric", "precision": size, "scale": scale}),
            (f"{time} {zone}", {"name": f"{time} {zone}"}),
            (f"{time}({size}) {zone}", {"name": f"{time} {zone}", "precision": size}),
            (
                f"interval {fields}({size})",
                {"name": "interval", "precision": size, "interval_fields": fields},
            ),
        ]
    )
    array = rng.random() < 0.3
    return spelling + "[]" * array, ColumnType(**parts, array=array)


@pytest.mark.parametrize("seed", range(3))
def test_parsing_gives_back_the_parts_of_any_spelling(seed):
    rng = random.Random(seed)
    for spelling, parts in (random_type(rng) for _ in range(500)):
        assert ColumnType.parse(spelling) == parts, spelling


@pytest.mark.parametrize("seed", range(3))
def test_holding_is_reflexive_and_transitive_and_carries_over_to_arrays(seed):
    rng = random.Random(seed)
    spellings = sorted({random_type(rng)[0] for _ in range(200)})
    held = {wide: {narrow for narrow in spellings if holds(wide, narrow)} for wide in spellings}
    assert sum(map(len, held.values())) > 2 * len(spellings)
    for wide in spellings:
        assert wide in held[wide]
        for middle in held[wide]:
            assert held[middle] <= held[wide], (wide, middle)
    scalars = [each for each in spellings if not each.endswith("[]")]
    for wide, narrow in product(scalars, repeat=2):
        assert holds(f"{wide}[]", f"{narrow}[]") == (narrow in held[wide]), (wide, narrow)


@pytest.mark.parametrize("seed", range(3))
def test_a_numeric_holds_another_exactly_if_its_largest_value_fits(seed):
    rng = random.Random(seed)
    for _ in range(500):
        wide, narrow = ((rng.randint(1, 9), rng.randint(-4, 9)) for _ in range(2))
        largest = Decimal(10 ** narrow[0] - 1).scaleb(-narrow[1])
        units = largest.scaleb(wide[1])
        fits = units == int(units) and units < 10 ** wide[0]
        spellings = [f"numeric({digits},{scale})" for digits, scale in (wide, narrow)]
        assert holds(*spellings) == fits, spellings
