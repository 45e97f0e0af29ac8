"""The node cache: local copies of a store's snapshots.

It serves remote stores, and sealed ones, whose snapshots are authenticated and encrypted with the
sealing key. Start reading at node_cache.py. ../__init__.py defines blob, chunk, address and draft.
"""
