"""The one loop, its stages and its checkpoints."""
