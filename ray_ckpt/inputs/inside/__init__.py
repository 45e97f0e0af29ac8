"""Runs in every Python process of an engine, and logs what the preloaded C library cannot see.

Start with recorder.py, which installs the hooks. log.py writes the events, and the owner parses
them in ray_ckpt.inputs.events. "Own" code is the user's, as opposed to an installed library's or
ray-ckpt's ("ours"); callers.py tells them apart. These modules load as Python starts, so most avoid
slow imports such as `typing`.
"""
