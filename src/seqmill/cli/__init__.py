"""The command line: arguments in, a library call, results out."""
