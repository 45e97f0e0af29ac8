"""The code that runs in vLLM's own processes. Importing any of it does not import vLLM.

Start reading at frontend.py. Every use of vLLM's internals is in private.py.
"""
