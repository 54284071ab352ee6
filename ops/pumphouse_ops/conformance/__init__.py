"""The pytest suite that every sink passes. See docs/connectors.md."""
