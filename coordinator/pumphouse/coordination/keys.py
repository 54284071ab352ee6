"""The names of partitions, and of the cluster's Redis keys and channels."""

import hashlib
import re
from dataclasses import dataclass
from typing import Literal

from pumphouse.errors import BadInput
from pumphouse.secrets import redact
from pumphouse.specs import NAME_PATTERN

KEY_FORMAT = 1
DEFAULT_NAMESPACE = "pumphouse"
HOME = "home"
#: The ends of the names of services that others run.
RUNTIME, CONNECTOR = "@runtime", "@connect"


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


def check_service_name(name: str) -> str:
    """A dot keeps it apart from any pipeline's."""
    if len(name) > 200 or not re.fullmatch(r"\w[\w-]*(\.[\w-]+)+", name, re.ASCII):
        cause = f"{shown(name)} is not a valid name for a function."
        raise BadInput("bad_name", cause, "Write MODULE.NAME, in ASCII.")
    return name


def sink_service_name(pipeline: str, sink: str) -> str:
    return f"{pipeline}:{sink}"


def is_service(name: str) -> bool:
    """A service has shards to lease, no outbox, and lives on the home group."""
    return bool(re.fullmatch(r"[\w-]+([.:@][\w-]+)+", name, re.ASCII))


def own_id(name: str) -> str:
    """The same for every caller, so that many can declare one name at once."""
    return hashlib.sha256(name.encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Partition:
    """A pipeline's capture, its delivery to one sink, or one shard of a service."""

    pipeline: str
    sink: str | None = None
    shard: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Partition":
        match text.split("/"):
            case [pipeline, "capture"]:
                return cls(check_name("pipeline", pipeline))
            case [pipeline, "delivery", sink]:
                return cls(check_name("pipeline", pipeline), check_name("sink", sink))
            case [name, "shard", number] if is_service(name) and re.fullmatch("[0-9]{1,4}", number):
                return cls(name, shard=int(number))
        raise BadInput(
            "bad_name",
            f"{shown(text)} is not a partition.",
            "Write PIPELINE/capture, PIPELINE/delivery/SINK or FUNCTION/shard/N.",
        )

    @property
    def kind(self) -> Literal["capture", "delivery", "shard"]:
        if self.shard is not None:
            return "shard"
        return "capture" if self.sink is None else "delivery"

    @property
    def peer(self) -> str:
        return {"capture": "source", "delivery": "sink", "shard": "store"}[self.kind]

    @property
    def role(self) -> str:
        if self.shard is not None:
            return f"shard/{self.shard}"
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
    def services(self) -> str:
        return f"{self.prefix}services"

    @property
    def wake_channel(self) -> str:
        return f"{self.prefix}wake"

    def presence_channel(self, nonce: str) -> str:
        return f"{self.prefix}presence:{nonce}"

    def pipeline(self, name: str, part: str = "") -> str:
        return f"{self.prefix}{{{name}}}:{part}"
