"""Arguments and results, as JSON."""

from typing import Any

from pydantic import TypeAdapter
from pydantic_core import to_json

_HIDDEN = b'"**********"'


def as_json(adapter: TypeAdapter[Any], value: Any) -> str:
    text = adapter.dump_json(value, by_alias=True, round_trip=True)
    if _HIDDEN in text and adapter.validate_json(text) != value:
        raise ValueError("a secret would be stored as asterisks. Pass its name, or make it a str")
    return text.decode()


def as_stated(adapter: TypeAdapter[Any], value: Any) -> str:
    """Return JSON that is the same in every process: sets sorted, and defaults left out."""
    options: dict[str, Any] = {"by_alias": True, "round_trip": True, "exclude_unset": True}
    try:
        return _dump(_in_order(adapter.dump_python(value, **options))).decode()
    except (TypeError, ValueError):
        # Such as a set of models, which pydantic can write only as JSON.
        return adapter.dump_json(value, **options).decode()


def _in_order(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _in_order(each) for name, each in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(_in_order, value), key=_dump)
    return list(map(_in_order, value)) if isinstance(value, list | tuple) else value


def _dump(value: Any) -> bytes:
    return to_json(value, inf_nan_mode="strings")
