"""What an operator can do. The command line and the API both call these."""
