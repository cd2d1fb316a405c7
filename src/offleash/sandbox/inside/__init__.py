"""These programs run inside the sandbox, on the system's Python 3.9 or later, with the standard library only."""
