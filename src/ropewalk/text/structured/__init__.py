"""Constrained decoding with JSON schemas, regular expressions and grammars, through llguidance."""
