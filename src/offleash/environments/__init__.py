"""Environments, which respond to the model between its turns. The simplest has one turn and no response."""
