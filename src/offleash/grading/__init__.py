"""Decides whether a completion is correct: the verifiers, test suites for code, and grading a table's rows."""
