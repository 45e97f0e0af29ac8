"""The CUDA driver, device memory and the transfer engine."""
