"""Measurements beside other libraries. `make bench` runs them."""
