"""The unit in which GPU memory is checked and stored. The loader imports this without msgspec."""

CHUNK = 2 << 20
FINGERPRINT = 32  # the bytes in that of one chunk
