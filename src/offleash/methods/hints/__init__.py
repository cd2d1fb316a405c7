"""Prefix hints, for any recipe: cutting them from worked solutions, training with them, and their report."""
