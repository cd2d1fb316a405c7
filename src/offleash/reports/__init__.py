"""Showing results to the user, in the terminal and as HTML pages."""
