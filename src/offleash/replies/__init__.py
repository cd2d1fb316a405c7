"""Takes a model's reply apart: its reasoning, its tool calls, its code and its loops."""
