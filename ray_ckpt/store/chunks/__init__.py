"""The chunks that a store's snapshots share: how they are named, found, written and deleted.

Start reading at directory.py. collector.py gives the rules that writers and gc follow.
"""
