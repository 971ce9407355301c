"""Rows on disk: the cache, its keys, and reading Arrow."""
