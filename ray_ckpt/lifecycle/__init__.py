"""Takes any Workload through its life: lookup, capture, restore, cold start, sleep and wake.

This code runs in the owner. Start reading at startup.py, which decides how a replica starts.
sleep.py puts a running replica to sleep and wakes it.
"""
