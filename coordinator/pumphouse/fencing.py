"""The fencing token, which is all that a connector knows of leases."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Token:
    """What a sink stores to refuse earlier owners.

    The placement rises with each move between groups. The nonce is there because a Redis that
    rolls back can issue an epoch twice.
    """

    placement: int
    epoch: int
    nonce: str = field(repr=False)

    def may_replace(self, stored: "Token") -> bool:
        """Return whether this token's owner may write to a sink that holds `stored`."""
        return self == stored or (self.placement, self.epoch) > (stored.placement, stored.epoch)


class FencedOut(Exception):
    """A sink holds a token that the writer's own may not replace."""

    def __init__(self, stored: Token) -> None:
        super().__init__(f"The sink belongs to epoch {stored.epoch}.")
        self.stored = stored
