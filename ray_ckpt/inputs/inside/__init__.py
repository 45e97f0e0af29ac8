"""Runs in every Python process of an engine, to record what it reads."""
