"""The command line. `main` has its grammar, and each command is a module with a `run(args)`."""
