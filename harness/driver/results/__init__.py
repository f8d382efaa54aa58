"""Results on disk: one file a cell."""
