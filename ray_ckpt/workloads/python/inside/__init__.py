"""Runs in the engine's main process, to make the object and call its methods.

Start reading at main.py, and then runner.py.
"""
