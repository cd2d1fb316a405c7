"""A study compares training methods over several seeds at an equal budget."""
