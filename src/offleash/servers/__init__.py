"""vLLM as the sampler: talking to servers, handing them each new policy, and starting them."""
