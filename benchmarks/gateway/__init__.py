"""Benchmarks of the gateway, `ray-ckpt serve`."""
