"""Sources with a length whose files are fetched a block at a time, and never whole."""
