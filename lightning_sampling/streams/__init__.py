"""Sources without random access: their parts, and the lanes in which readers go through them."""
