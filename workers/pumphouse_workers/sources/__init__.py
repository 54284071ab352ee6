"""Sources that ship with Pumphouse. Each is found by entry point."""
