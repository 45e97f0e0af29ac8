"""Benchmarks of SGLang, vLLM and other server commands under their launchers."""
