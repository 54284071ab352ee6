"""Compares a source's tables with a sink's."""
