"""Finds overthinking in reasoning, and reports it. Swift trains on the same detectors.

The package is not called `overthinking`, since that would hide the public function.
"""
