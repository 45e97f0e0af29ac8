"""Any server command: `ray-ckpt launch`. Runs in the owner."""
