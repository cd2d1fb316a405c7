"""Clients of vLLM, llama.cpp and chat endpoints. They also start vLLM, and send it new weights."""
