"""Loads a user's Python, calls it within a time limit, and tells when it has changed."""
