"""The pipeline here scores rollouts with the verifier and the rewards. A method's own rewards are in `methods/`."""
