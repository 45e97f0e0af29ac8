"""What runs in vLLM's own processes. Importing any of it does not import vLLM."""
