"""The command line: thin layers over the workflows. Heavy imports sit inside the commands."""
