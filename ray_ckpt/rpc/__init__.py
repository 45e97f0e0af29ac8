"""Typed calls between our processes. Both ends run this code."""
