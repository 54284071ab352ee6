"""The shared parts of every source that has no replication slot and is never written to.

Such a source extends `ReadOnlyConnector` and `Database`. See docs/source-connectors.md.
"""
