"""A release of SGLang that has a command line and a server, and none of the hooks that we need."""
