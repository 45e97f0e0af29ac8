"""Runs in the process that owns one server, in that server's Python environment."""
