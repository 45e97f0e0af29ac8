"""Takes any Workload through its life: lookup, capture, restore, cold start, sleep and wake.

Start reading at startup.py, which decides how a replica starts. sleep.py puts a running replica to
sleep and wakes it.

Words that these modules use; docs/glossary.md has more:

engine     The processes that are captured and restored: the user's class or server.
owner      The process that starts the engine and is not captured. All but inside/ runs there.
launch     The command, environment and folders with which this node would start the engine.
agent      A thread in each Python process of the engine, which runs functions for the owner.
peer       The owner's handle for running functions in one process of the engine.
dump       CRIU's saving of the engine's processes to files.
canary     A request with a repeatable answer. A restored copy must answer as the original did.
hooks      The methods of the user's class that run around a capture, such as after_restore().
note       A small fact that a node remembers between starts, such as a recent failure.
loader     A process that fills GPU memory during a restore or a wake.
front end  A way to use ray-ckpt, such as Engine or a launcher. Advice is worded for each.

The "allocator library" is preloaded into the engine and takes over cudaMalloc, so that ray-ckpt can
move GPU memory faster than the driver does.
"""
