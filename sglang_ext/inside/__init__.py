"""The code that runs in SGLang's own processes. Importing any of it does not import SGLang.

Start reading at frontend.py. Every use of SGLang's internals is in private.py.
"""
