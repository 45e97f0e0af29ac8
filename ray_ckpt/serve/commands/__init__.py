"""The Ray side of `ray-ckpt build`, `explain` and `prefetch`."""
