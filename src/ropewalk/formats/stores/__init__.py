"""Model stores: the Hugging Face hub and its cache, Ollama's local store, and model name resolution."""
