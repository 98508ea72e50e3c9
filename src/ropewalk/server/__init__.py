"""The HTTP server: the OpenAI and Ollama APIs, translated to one request type. It does not use tensors."""
