"""Status: what each pipeline is doing, what is wrong with it, and waiting for it to catch up."""
