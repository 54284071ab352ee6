"""Rows that a sink refuses, and where they are kept."""
