"""The worker, its pumps and the connectors."""
