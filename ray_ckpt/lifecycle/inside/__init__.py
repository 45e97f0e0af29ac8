"""Runs in every Python process of an engine: the agent, and what makes copies differ."""
