"""GPU kernels, as PTX with a wrapper each. Their CUDA source is in native/kernels.

Start reading at module.py, which loads and launches any of them.
"""
