"""Where checkpoints, dead letters, decisions and calls are kept outside Redis."""
