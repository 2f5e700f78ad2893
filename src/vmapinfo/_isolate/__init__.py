"""Looking without touching: copies, the write guard and the sandbox."""
