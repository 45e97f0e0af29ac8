"""On the engine's PYTHONPATH."""

import os

FOLDER = os.path.dirname(os.path.abspath(__file__))
