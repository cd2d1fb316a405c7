"""This package runs model-written code in a sandbox."""
