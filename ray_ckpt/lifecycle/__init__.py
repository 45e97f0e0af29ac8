"""Looks a snapshot up, captures, restores and suspends, for any Workload. Runs in the owner."""
