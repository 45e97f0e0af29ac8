"""The owner's side of a @checkpointable class in a plain Ray actor, or in Ray Data.

Start with shell.py. The engine's side is in inside/actor_runner.py. Nothing here imports Serve.
"""
