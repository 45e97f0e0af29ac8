"""Runs any server command from a snapshot, as `ray-ckpt launch` does. This code runs in the owner.

Start reading at workload.py. readiness.py waits for the command to serve, and relay.py passes its
clients' connections on to it.
"""
