def load_plugins():
    """Loads none."""
