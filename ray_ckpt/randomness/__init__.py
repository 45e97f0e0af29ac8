"""Finds the random generators of native code in saved memory, so that each copy can get new ones.

All copies that are restored from one snapshot begin with the same memory, and would otherwise draw
the same numbers.

Start reading at plan.py. Most other modules recognise one kind of generator each. The generators of
Python itself are renewed by lifecycle/inside/generators.py.

Words that these modules use:

dump    The files in which CRIU has saved the processes, also called its images.
renew   To overwrite part of a generator in a restored copy, so that it gives new numbers.
draw    One request for entropy, such as a call of getrandom, or the bytes that it returned.
site    A place in a program or library that drew entropy, or that watches for forks.
needle  A byte string to search memory for, given by its first four bytes, its size and its hash.
agent   ray-ckpt's thread in each Python process, which renews the generators of Python.
"""
