"""GPU kernels, as PTX with a wrapper each. Their CUDA source is in native/kernels."""
