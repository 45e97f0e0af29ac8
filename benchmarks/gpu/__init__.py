"""Benchmarks of packing GPU memory, and of moving it to and from the GPU."""
