"""What a snapshot is, and when it may be used."""
