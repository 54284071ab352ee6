"""Reads and writes pipeline files, and keeps passwords out of what is shown."""
