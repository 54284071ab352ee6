"""The actions that an operator can take. The command line and the API both call these."""
