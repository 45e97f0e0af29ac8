"""Stores, which keep snapshots, and the node cache in front of them.

Start reading at repository.py. An unsealed folder is used where it is (in_place.py). Every other
store is read and written through the node cache (remote/ and cache/). These terms recur:

- A blob is one named run of a snapshot's bytes, such as a file of memory pages.
- The manifest lists a snapshot's blobs. A snapshot exists once its manifest does.
- A draft is a snapshot that is still being written.
- A chunk is a part of a blob that snapshots can share. Its address is a hash of its bytes.
- A piece is the 1 MiB unit in which blobs are transferred and sealed.
- `key` is always a lookup key, and `folder` is often a snapshot's "KEY/ID" path in a store.
- `stall_seconds` is how long a store may make no progress (RAY_CKPT_STORE_TIMEOUT).
- gc is the garbage collection that `ray-ckpt gc` runs.
"""
