"""The sandbox, CRIU and the process image."""
