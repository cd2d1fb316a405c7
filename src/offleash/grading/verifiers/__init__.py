"""Verifiers decide whether a completion is correct."""
