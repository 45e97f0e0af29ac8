"""vLLM from a snapshot: the launcher and a Ray Serve deployment."""
