"""Compute the weights of Adaptive Data Optimization (Jiang et al., arXiv 2410.11820)."""
