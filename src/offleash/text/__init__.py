"""Reading what a model wrote: its reasoning block and its final answer."""
