"""Stores that are read and written through the node cache: fsspec, S3 and sealed folders."""
