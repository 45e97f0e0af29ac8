"""Saves and restores GPU state. Modules here run in the owner, or serve the subfolders too."""
