"""The chunks that a store's snapshots share: how they are named, found, written and deleted."""
