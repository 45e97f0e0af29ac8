"""`Engine`: an object of a Python class, and calls to its methods. This code runs in the owner.

Start reading at engine.py. workload.py takes the object through a capture and a restore.
"""
