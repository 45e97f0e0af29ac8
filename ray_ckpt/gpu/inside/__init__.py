"""Runs in each process of an engine that uses a GPU."""
