"""The node cache: local copies of a remote or sealed store's snapshots."""
