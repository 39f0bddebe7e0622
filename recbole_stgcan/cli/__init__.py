"""The command line: parses the arguments, calls a job, and prints its result."""
