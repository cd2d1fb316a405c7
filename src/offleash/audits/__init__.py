"""Audits read samples and say what training did. They never import training, nor torch."""
