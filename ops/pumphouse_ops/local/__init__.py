"""Temporary servers, workers and workloads on this machine, for the demo, chaos and tests."""
