"""Tiny models for the lab's worlds, and what can be known about them exactly."""
