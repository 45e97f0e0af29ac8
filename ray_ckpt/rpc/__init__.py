"""Typed calls between our processes. Both ends run this code.

There are two kinds. Start with calls.py, which makes one blocking call at a time over a Channel,
and can pass file descriptors. link.py makes many asyncio calls at once, with pickled values and
streams.
"""
