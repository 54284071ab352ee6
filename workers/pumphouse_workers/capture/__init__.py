"""The capture pump, which reads a source's log into the outbox."""
