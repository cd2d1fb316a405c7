"""Sampling completions from a model, and taking gradient steps on it."""
