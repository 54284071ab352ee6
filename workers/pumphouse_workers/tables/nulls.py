"""Treats a NULL in a NOT NULL column as a schema change, under the sink's policy.

The log does not say when a NOT NULL was dropped for a while, so only the NULL shows it.
"""

from pumphouse import schema
from pumphouse.progress import Approval, Checkpoint
from pumphouse.schema import AppliedChange, AwaitingApproval, Policy, SchemaPlan


class NullPolicy:
    """Decides whether a sink may drop a NOT NULL in order to take a row."""

    def __init__(self, pipeline: str, policy: Policy, checkpoint: Checkpoint) -> None:
        self._pipeline = pipeline
        self._policy = policy
        self._approvals = {
            command.id: command.by
            for command in checkpoint.commands
            if isinstance(command, Approval)
        }
        #: The sink's last commit, after which a NULL shows. The sink keeps it current.
        self.position = checkpoint.position or ""

    def admit(self, table: str, column: str, target: str, ddl: str) -> AppliedChange:
        """Return the change for the sink's history, or raise if `ddl` still needs an approval."""
        change = schema.null_arrived(table, column, self.position)
        approver = self._approvals.pop(change.id, None)
        if approver is None and schema.needs_approval(change, self._policy):
            plan = SchemaPlan(table, target, [change], [change.id], [ddl], None, backfill=False)
            raise AwaitingApproval(self._pipeline, [plan])
        return AppliedChange(change, approver)
