"""The lab's worlds, and a tiny model for each."""
