"""The code that runs in the engine of a @checkpointable deployment. Start with runner.py.

An engine is not connected to Ray. These modules make Serve's handles, contexts, logs and metrics
work there anyway, by asking the owner, which is the Serve replica.
"""
