"""The names of partitions, and of the cluster's Redis keys and channels."""

import re
from dataclasses import dataclass
from typing import Literal

from pumphouse.errors import BadInput
from pumphouse.secrets import redact
from pumphouse.specs import NAME_PATTERN

KEY_FORMAT = 1
DEFAULT_NAMESPACE = "pumphouse"
HOME = "home"


def shown(name: str) -> str:
    """For a message. What was typed as a name may be a URL, with its password."""
    return repr((redact(name) if "://" in name else name)[:160])


def check_name(what: str, name: str) -> str:
    if len(name) > 63 or not re.fullmatch(NAME_PATTERN, name):
        raise BadInput(
            "bad_name",
            f"{shown(name)} is not a valid name for a {what}.",
            "Use up to 63 letters, digits, - and _.",
        )
    return name


@dataclass(frozen=True)
class Partition:
    """A pipeline's capture, or its delivery to one sink."""

    pipeline: str
    sink: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Partition":
        match text.split("/"):
            case [pipeline, "capture"]:
                return cls(check_name("pipeline", pipeline))
            case [pipeline, "delivery", sink]:
                return cls(check_name("pipeline", pipeline), check_name("sink", sink))
        raise BadInput(
            "bad_name",
            f"{shown(text)} is not a partition.",
            "Write PIPELINE/capture or PIPELINE/delivery/SINK.",
        )

    @property
    def kind(self) -> Literal["capture", "delivery"]:
        return "capture" if self.sink is None else "delivery"

    @property
    def peer(self) -> str:
        return "source" if self.sink is None else "sink"

    @property
    def role(self) -> str:
        return "capture" if self.sink is None else f"delivery/{self.sink}"

    def __str__(self) -> str:
        return f"{self.pipeline}/{self.role}"


@dataclass(frozen=True)
class Keys:
    """One group's keys. Those of a pipeline are named in lua/_shared.lua."""

    namespace: str
    group: str

    @property
    def format(self) -> str:
        """The one key whose name has no version, so that every release can find it."""
        return f"{self.namespace}:format"

    @property
    def topology(self) -> str:
        return f"{self.namespace}:v{KEY_FORMAT}:topology"

    @property
    def groups(self) -> str:
        return f"{self.namespace}:v{KEY_FORMAT}:groups"

    @property
    def removed(self) -> str:
        """Names and ids of removed pipelines, which neither --config nor a group may bring back."""
        return f"{self.namespace}:v{KEY_FORMAT}:removed"

    @property
    def jobs(self) -> str:
        """The start of rq's keys."""
        return f"{self.namespace}:v{KEY_FORMAT}:rq"

    @property
    def prefix(self) -> str:
        return f"{self.namespace}:v{KEY_FORMAT}:{self.group}:"

    @property
    def pipelines(self) -> str:
        return f"{self.prefix}pipelines"

    @property
    def wake_channel(self) -> str:
        return f"{self.prefix}wake"

    def presence_channel(self, nonce: str) -> str:
        return f"{self.prefix}presence:{nonce}"

    def pipeline(self, name: str, part: str = "") -> str:
        return f"{self.prefix}{{{name}}}:{part}"
