"""Where snapshots are kept: the node cache and the fsspec store."""
