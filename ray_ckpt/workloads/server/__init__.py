"""What all launchers of inference servers share. Runs in the owner."""
