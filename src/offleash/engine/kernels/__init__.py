"""Faster or leaner replacements for parts of a model's forward and backward passes."""
