"""Sources without random access: their shards, and the lanes in which readers go through them."""
