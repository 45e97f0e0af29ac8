"""The unit in which GPU memory is verified and stored.

It has a module of its own so that the loader can import it without importing msgspec.
"""

CHUNK = 2 << 20
FINGERPRINT = 32  # the size of a chunk's fingerprint, in bytes; see native/fingerprint.h
