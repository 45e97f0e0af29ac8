"""This folder is put on the engine's PYTHONPATH, so that Python imports its sitecustomize.py."""

import os

FOLDER = os.path.dirname(os.path.abspath(__file__))
