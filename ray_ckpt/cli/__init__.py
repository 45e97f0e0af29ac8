"""The ray-ckpt command. Start with main.py, which lists the subcommands and their modules.

A subcommand's docstring is its --help text. Most imports are inside the subcommands' functions, so
that running one does not pay for importing the others.
"""
