"""The sandbox's first process: all the code that runs with privileges. Standard library only."""
