"""The command line: options in, library calls, and all printing."""
