"""What runs in the engine of a Serve replica, in place of Ray."""
