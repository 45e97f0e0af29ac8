"""Code that runs in every Python process of an engine.

boot/sitecustomize.py runs first and starts the agent (agent.py), through which the owner calls the
rest. Start reading at process_state.py, which prepares a process for a dump and adapts a copy.
"""
