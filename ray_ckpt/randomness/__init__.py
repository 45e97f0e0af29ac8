"""Finds the random generators of native code in a dump, so that each copy can get new ones.

Start reading at plan.py. Most other modules recognise one kind of generator each. The generators of
Python itself are renewed by lifecycle/inside/generators.py.
"""
