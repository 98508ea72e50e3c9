"""The paged KV cache: page allocation, prefix caching and context shift."""
