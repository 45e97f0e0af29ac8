"""Runs more models than fit at once, by deciding which are awake, sleeping or stopped."""
