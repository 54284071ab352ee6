"""The delivery pump, which writes the outbox's batches to one sink."""
