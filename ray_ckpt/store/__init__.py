"""Where snapshots are kept. A local folder is used in place; see remote/ for other stores."""
