"""SGLang from a snapshot: the launcher, its plugin and a Ray Serve deployment."""
