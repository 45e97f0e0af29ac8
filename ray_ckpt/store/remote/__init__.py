"""Stores that are read and written through the node cache: fsspec, S3 and sealed folders.

Start reading at store.py. A restore goes on in download.py, and a capture in upload.py.
"""
