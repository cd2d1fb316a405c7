"""Scoring rollouts with the verifier and the rewards. A method's own rewards are kept with the method."""
