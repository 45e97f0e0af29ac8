"""Replays a trace of requests against real autoscaling policies, on a simulated clock.

Start with comparison.py. trace.py reads a trace, and deployment.py runs one simulation.
"""
