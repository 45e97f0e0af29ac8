"""The project's benchmarks. `python -m benchmarks --help` lists them.

Each is a module with two functions: `add_arguments(parser)`, and `run(args)`, which returns its
results as a dictionary. A run has failed if it raises, or if its results list any "failures".
"""
