"""Benchmarks of looking up, checking and downloading snapshots."""
