"""More models than fit: which of them is awake, asleep or only a snapshot."""
