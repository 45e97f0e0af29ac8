"""Facts about this machine: its cores, memory, disks and programs, and its notes.

Each module is a few functions on one subject, and can be read alone. Several of them read /proc and
/sys through kernel.py. private.py and writers.py keep other users away from snapshots.
"""
