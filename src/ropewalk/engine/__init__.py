"""The inference engine: model loading, continuous batching, the paged KV cache and sampling."""
