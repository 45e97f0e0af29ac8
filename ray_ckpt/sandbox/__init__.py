"""The namespaces that an engine runs in, as the owner controls them."""
