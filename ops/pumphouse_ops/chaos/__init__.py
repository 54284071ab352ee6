"""`pumphouse chaos`: real faults on a local cluster, and an independent check of the result.

`runner` injects `faults` and `actions` into a `ChaosCluster` and records a `History`. `checker`
then tests that history against the guarantees, and `report` presents the verdict.
"""
