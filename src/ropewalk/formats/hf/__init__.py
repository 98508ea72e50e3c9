"""Directories in the format of Hugging Face transformers, translated to GGUF's keys and tensor names."""
