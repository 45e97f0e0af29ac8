"""When a snapshot may be used: what initialisation read, and whether it has changed since."""
