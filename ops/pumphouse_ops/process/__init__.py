"""Running as a process: logs, signals and child workers."""
