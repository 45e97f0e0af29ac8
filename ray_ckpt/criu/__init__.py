"""CRIU's command line and its images. Runs in the owner."""
