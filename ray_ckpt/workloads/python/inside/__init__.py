"""Runs in the engine's main process: makes the object and calls its methods."""
