"""Running model-written code in a sandbox."""
