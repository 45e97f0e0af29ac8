"""The snapshot format: the manifest, its blobs, and what they describe."""
