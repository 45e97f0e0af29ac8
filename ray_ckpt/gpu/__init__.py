"""Saves and restores GPU state.

The modules here run in the owner, or are shared with the subfolders, which run in other processes.
Start reading at capture.py and restore.py. sleep.py uses both, for an engine that lives on.
guard.py decides whether the driver may checkpoint an engine that has several ranks.

A "region" is all that one process has allocated on one GPU, and a "chunk" is 2 MiB of it.
"""
