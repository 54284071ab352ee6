"""Benchmarks. Run them alone on the machine: python -m bench --help."""
