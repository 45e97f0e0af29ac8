"""Saves and restores GPU state.

The modules here run in the owner, or are shared with the subfolders, which run in other processes.
A "region" is all that one process has allocated on one GPU, and a "chunk" is 2 MiB of it.
"""
