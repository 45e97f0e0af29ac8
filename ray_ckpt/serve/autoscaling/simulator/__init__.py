"""Replays a trace of requests against real autoscaling policies, on a simulated clock."""
