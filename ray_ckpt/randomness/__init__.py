"""Finds the random generators of native code in a dump, so that each copy can get new ones.

The generators of Python itself are renewed by lifecycle/inside/generators.py.
"""
