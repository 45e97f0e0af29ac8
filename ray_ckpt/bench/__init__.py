"""The measurements of `ray-ckpt bench`. Start with measure.py.

The benchmarks package in the repository uses them too.
"""
