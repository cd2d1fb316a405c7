"""Writing a model as a GGUF file for llama.cpp, and pushing exports to the Hugging Face Hub."""
