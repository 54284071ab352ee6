"""Reads the JSON files that people give to the reports."""

import json
import re
from collections.abc import Sequence
from decimal import MAX_EMAX, MIN_EMIN, Context, Decimal
from difflib import get_close_matches
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Annotated, Any, NoReturn, TypeVar

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, ValidationError

from pumphouse.errors import BadInput
from pumphouse.specs import Spec

MAX_BYTES = 512 * 2**20
MAX_DEPTH = 64
_ALL_BUT_BRACKETS = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[^][{}"]++', re.DOTALL)
_STEPS = {"{": 1, "[": 1, "}": -1, "]": -1}
_OFFSET = re.compile(r"([0-9a-f]{1,8})/([0-9a-f]{1,8})|0x([0-9a-f]{1,100})|([0-9]{1,100})")


class Input(Spec):
    """The base of input models. Other tools' keys are ignored, unless they look misspelt."""

    model_config = ConfigDict(extra="ignore", allow_inf_nan=False)

    @classmethod
    def _with_defaults(cls, fields: dict[str, Any]) -> dict[str, Any]:
        known = cls.__pydantic_fields__.keys()
        for key in sorted(fields.keys() - known):
            for near in get_close_matches(key[:100], known - fields.keys(), n=1, cutoff=0.9):
                raise ValueError(f"{key[:100]} is not a known key. Did you mean {near}")
        return {key: value for key, value in fields.items() if value is not None}


class Policy(Input):
    """The base of policy files, in which every unknown key is an error."""

    model_config = ConfigDict(extra="forbid")


def offset_number(written: str | int) -> int:
    """Return an offset's value, from an LSN such as 16/B374D848, or from hex or decimal."""
    found = _OFFSET.fullmatch(str(written).strip().lower())
    if not found:
        raise ValueError("write a position as 16/B374D848, as 0x1F or in decimal")
    if found[1]:
        return int(found[1], 16) << 32 | int(found[2], 16)
    return int(found[3], 16) if found[3] else int(found[4])


def _checked_offset(written: Any) -> Any:
    offset_number(written)
    return written


Offset = Annotated[str | int, BeforeValidator(_checked_offset)]
OptionalOffset = Annotated[
    Offset | None, BeforeValidator(lambda written: None if written == "" else written)
]
Word = Annotated[str, AfterValidator(lambda text: text.strip().lower())]
Amount = Annotated[float, Field(ge=0)]
Count = Annotated[int, Field(ge=0)]
Names = Annotated[
    list[str],
    BeforeValidator(lambda written: [written] if isinstance(written, str) else written),
    AfterValidator(lambda names: [each for each in names if each.strip()]),
]

M = TypeVar("M", bound=Input)


def load(path: Path, model: type[M]) -> M:
    return validate(path, parse(path, read(path)), model)


def read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1) if path.stat().st_size <= MAX_BYTES else None
    except OSError as error:
        refuse(path, f"it cannot be read: {error.strerror}", "Check the path.")
    if content is None or len(content) > MAX_BYTES:
        refuse(path, "it is larger than 512 MiB", "Use a smaller window.")
    return content


def parse(path: Path, content: bytes) -> Any:
    """Parse JSON strictly. Raises `BadInput` for a repeated key, a NaN or too deep a nesting."""
    try:
        text = content.decode("utf-8-sig")
        depths = accumulate(map(_STEPS.__getitem__, _ALL_BUT_BRACKETS.sub("", text)))
        if max(depths, default=0) > MAX_DEPTH:
            refuse(path, f"it is nested more than {MAX_DEPTH} deep")
        return json.loads(
            text, object_pairs_hook=_object, parse_float=_number, parse_constant=_no_constant
        )
    except UnicodeDecodeError:
        refuse(path, "it is not UTF-8 text", "Save it again as UTF-8.")
    except (ValueError, ArithmeticError) as error:
        refuse(path, f"it is not valid JSON: {error}")


def validate(path: Path, value: Any, model: type[M]) -> M:
    try:
        return model.model_validate(value)
    except ValidationError as error:
        first = error.errors(include_input=False, include_url=False)[0]
        field = "".join(
            f"[{each}]" if isinstance(each, int) else f".{each[:100]}" for each in first["loc"]
        )
        why = "it must be an object" if first["type"] == "model_type" else first["msg"]
        refuse(path, f"{field.lstrip('.') or 'the top level'}: {why.removeprefix('Value error, ')}")


def refuse(path: Path, cause: str, remedy: str = "Correct the file and try again.") -> NoReturn:
    raise BadInput("bad_file", f"{path}: {cause}.", remedy) from None


def _object(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        names = sorted(name for name, _ in pairs)
        twice = next(one for one, other in pairwise(names) if one == other)
        raise ValueError(f"an object has the key {twice[:100]!r} twice")
    return found


def _number(text: str) -> Any:
    """Parse a number. One with more digits than a float holds is kept exactly, as an object.

    Otherwise it would compare equal to the nearest float.
    """
    value = float(text)
    if repr(value) == text or Decimal(repr(value)) == Decimal(text):
        return value
    return {
        "\0number": str(Decimal(text).normalize(Context(len(text), Emax=MAX_EMAX, Emin=MIN_EMIN)))
    }


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")
