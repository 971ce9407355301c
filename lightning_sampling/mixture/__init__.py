"""Open every source of a config, and plan what is drawn from them."""
