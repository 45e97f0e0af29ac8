"""Starts an inference server from a snapshot, for every front end. This code runs in the owner.

Start reading at spec.py, which describes a server, and starter.py, which starts it. launcher.py
adds what a foreground process needs, and proxied.py what the gateway and Ray Serve need.
For SGLang and vLLM, flags.py reads the command line, plan.py divides it, and hooked.py takes the
server through its lifecycle. Any other command is in ../command.
"""
