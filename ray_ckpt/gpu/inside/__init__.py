"""Code that runs in each process of an engine that uses a GPU. Start reading at steps.py."""
