"""Chunks that a store's snapshots share: their addresses, files, writing and collection."""
