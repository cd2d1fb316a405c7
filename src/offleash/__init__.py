"""Train language models with verifiable rewards, and see what the training really did."""
