"""`pumphouse chaos`: real faults on a local cluster, and a separate judge of what happened."""
