"""The routes of llama.cpp and vLLM that editors and evaluation tools call."""
