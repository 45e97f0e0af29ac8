"""Every use of Ray's private API, except the autoscaling simulator's. Start with ray_names.py.

When a Ray release changes its internals, only this folder should need to change.
"""
