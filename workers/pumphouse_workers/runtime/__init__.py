"""A worker process: its leases, and one thread for each partition that it owns."""
