"""Epoch-fenced partition leases and a bounded outbox, in Redis. See docs/library.md."""

from pumphouse.admin import Admin
from pumphouse.changes import Batch
from pumphouse.cluster import Cluster
from pumphouse.errors import BadInput, Blocked, Frozen, Moved, PumphouseError, Refused, Transient
from pumphouse.fencing import Token
from pumphouse.session import Claim, Session
from pumphouse.specs import PipelineSpec

__version__ = "0.1.0"

__all__ = [
    "Admin",
    "BadInput",
    "Batch",
    "Blocked",
    "Claim",
    "Cluster",
    "Frozen",
    "Moved",
    "PipelineSpec",
    "PumphouseError",
    "Refused",
    "Session",
    "Token",
    "Transient",
]
