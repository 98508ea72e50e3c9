"""Streaming parsers that separate reasoning and tool calls from generated text."""
