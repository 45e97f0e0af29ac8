"""Runs more models than fit at once, by deciding which are awake, sleeping or stopped.

Start reading at engines.py, which has the public `Pool`. policy.py decides where each model should
be, and scheduler.py carries that out. The gateway uses the same scheduler for servers.
"""
