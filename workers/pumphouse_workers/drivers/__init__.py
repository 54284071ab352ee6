"""Connections to databases and brokers, which sources, sinks and stores share."""
