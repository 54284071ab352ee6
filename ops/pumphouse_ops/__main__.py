from pumphouse_ops.cli import main

main()
