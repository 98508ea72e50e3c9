"""BPE, SentencePiece and WordPiece tokenizers, loaded from GGUF metadata or Hugging Face files."""
