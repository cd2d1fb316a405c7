"""The programs that run inside the sandbox, on the system's Python 3.9 or later and its standard library only."""
