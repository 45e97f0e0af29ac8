"""`Engine`: an object of a Python class, and calls to its methods. Runs in the owner."""
