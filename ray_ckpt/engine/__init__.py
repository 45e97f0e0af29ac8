"""The lifecycle of a replica, and what runs inside the sandbox."""
