"""Facts about this machine: its cores, memory, disks and programs, and its notes."""
