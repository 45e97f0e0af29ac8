"""Runs in the sandbox's first process: all the privileged code. Standard library only."""
