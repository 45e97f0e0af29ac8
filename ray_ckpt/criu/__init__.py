"""Saves an engine's processes with CRIU, and restores them. This code runs in the owner.

CRIU (https://criu.org) dumps a tree of processes into a folder of files, which it calls images.
The sandbox's supervisor runs it. The modules here prepare its arguments and convert its images.

blob       One stored file of a snapshot; see ray_ckpt.snapshot.
pack       To copy files into blobs. A PackedFile says where a file's content went.
held file  A file that the engine has open or mapped, and that CRIU gets as a descriptor.
page fill  Writing memory pages into the restored processes on many threads, in place of CRIU.
extent     A PID, an address and a length, which say where part of a blob of pages belongs.

Start with `dump` and `restore` in image.py. pages.py takes the pages out of the images at capture,
and page_fill.py puts them back.
"""
