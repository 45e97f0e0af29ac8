"""The node cache: local copies of a remote or sealed store's snapshots.

Start reading at node_cache.py.
"""
