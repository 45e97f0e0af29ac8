"""The ray-ckpt command."""
