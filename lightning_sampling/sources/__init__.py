"""What every source can do, and sources with random access."""
