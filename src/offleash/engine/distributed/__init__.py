"""Spreading sampling and training over the processes that torchrun starts."""
