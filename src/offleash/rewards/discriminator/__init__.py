"""VARL's discriminator (arXiv 2607.01181): how much an output looks like a human demonstration."""
