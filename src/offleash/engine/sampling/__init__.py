"""The samplers that generate completions in this process, and their KV cache."""
