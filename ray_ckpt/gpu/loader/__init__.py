"""Runs in the loader process, which fills GPU memory during a restore."""
