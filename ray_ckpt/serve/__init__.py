"""Ray Serve: the decorator, its shell and autoscaling."""
