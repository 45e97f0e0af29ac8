"""The measurements of `ray-ckpt bench`. The benchmarks package in the repository uses them too."""
