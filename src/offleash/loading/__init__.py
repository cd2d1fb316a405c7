"""Finds the model that a user names, and puts it to work: on this machine's devices, on servers or at an endpoint."""
