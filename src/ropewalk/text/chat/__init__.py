"""Chat templates: message validation, special-token escaping and sandboxed Jinja rendering."""
