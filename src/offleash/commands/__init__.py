"""The public functions, one to a module. The command line calls the same ones."""
