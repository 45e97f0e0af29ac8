"""The lookup key: what is known about a replica before it starts."""
