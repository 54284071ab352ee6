"""The description of one stored format: its keys, its version and its upgrades."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from pumphouse.errors import Blocked, UnknownFormat

T = TypeVar("T")


class Added(str):
    """A key that version 1 lacked. It is left out while its field is at its default.

    So an older release can still read every value that does not use it.
    """


@dataclass(frozen=True)
class Format:
    """The keys and version of one kind of stored value, and how to read older versions."""

    #: The subject of an error's sentence, such as "A dead letter".
    name: str
    #: The stored keys of each class, by the class's name. The outermost class comes first.
    keys: Mapping[str, Sequence[str]]
    #: The first turns plain data of version 1 into version 2, the second 2 into 3, and so on.
    upgrades: Sequence[Callable[[Any], Any]] = ()
    #: Every key is left out while its field is at its default.
    omits_defaults: bool = False
    #: Its classes refuse unknown keys themselves, or keep them as a connector's options.
    has_options: bool = False
    #: The key that holds the version. A value without it has version 1.
    version_key: str = "format"

    @property
    def version(self) -> int:
        return len(self.upgrades) + 1

    @cached_property
    def outer_keys(self) -> Sequence[str]:
        return next(iter(self.keys.values()))

    @cached_property
    def added_keys(self) -> frozenset[str]:
        return frozenset(
            key for keys in self.keys.values() for key in keys if isinstance(key, Added)
        )

    def upgrade(self, stored: T, version: object) -> T:
        """Bring plain data of that version up to date. Raises for a version that is unknown."""
        if type(version) is not int or not 1 <= version <= self.version:
            raise UnknownFormat(self.name, version, self.version)
        for step in self.upgrades[version - 1 :]:
            stored = step(stored)
        return stored

    def check_keys(self, found: Iterable[str], part: str) -> None:
        """Raise if a stored mapping has a key that is not listed for `part`."""
        if unknown := sorted(set(found).difference(self.keys[part])):
            raise self.unknown(f"the key {unknown[0][:100]!r}")

    def unknown(self, what: str) -> Blocked:
        return Blocked(
            "unknown_format",
            f"{self.name} has {what}, which this release does not know.",
            "Upgrade Pumphouse here to the release that wrote it.",
        )

    def damaged(self, why: str) -> Blocked:
        return Blocked(
            "unknown_format",
            f"{self.name} cannot be read: {why}.",
            "If a newer release wrote it, upgrade Pumphouse here. If it was edited, undo that.",
        )
