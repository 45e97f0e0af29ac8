"""The sandbox: the Linux namespaces in which an engine runs, so that CRIU can dump and restore it.

owner       The user's process, which stays outside the sandbox. This folder's modules run in it.
supervisor  The sandbox's first process, and the only one with privileges. It runs supervisor/.
engine      The user's model or server, with its child processes, under the supervisor.
isolated    With namespaces. Without them the engine cannot be captured, but needs no privileges.
run folder  A private folder for the sockets and files that the owner and the engine share.
roots       Host folders that are mounted at fixed paths in the sandbox; see snapshot/launch.py.

Start with client.py, through which the owner starts the supervisor and calls its methods.
resources.py decides what becomes of the engine's open files and sockets in a snapshot.
"""
