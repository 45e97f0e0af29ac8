"""Benchmarks of deployments under Ray Serve."""
