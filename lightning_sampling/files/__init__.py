"""Find data files, local or remote, and read their rows."""
