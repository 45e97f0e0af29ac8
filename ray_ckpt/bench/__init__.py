"""What `ray-ckpt bench` measures, and how. The scripts in benchmarks/ share it."""
