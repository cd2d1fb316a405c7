"""Turns a user's file or a built-in task into problems, and finds those that repeat."""
