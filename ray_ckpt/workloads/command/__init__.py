"""Runs any server command from a snapshot, as `ray-ckpt launch` does.

This code runs in the owner: the process that starts the command and is not captured with it. A
`Tree` is one run of the command: its processes, and the namespaces (the sandbox) that they are in.
A tree that starts without a snapshot may have no namespaces of its own, and is then not "isolated".

Start reading at workload.py. readiness.py waits for the command to serve, and relay.py passes its
clients' connections on to it.
"""
