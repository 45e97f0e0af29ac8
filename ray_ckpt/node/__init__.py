"""This machine: its cores, memory, disks and programs, and notes that outlast a process."""
