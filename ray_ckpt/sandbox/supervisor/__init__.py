"""The supervisor: the sandbox's first process, and all the code that runs with privileges.

Start with main.py, whose `Supervisor` has the methods that the owner calls. Every restore waits for
this process to start, so it imports only the standard library and small modules of ray-ckpt.

In a "private network", the engine has a network namespace of its own. egress.py connects it to the
outside, and the owner connects to it through `Supervisor.new_sockets`.
"""
