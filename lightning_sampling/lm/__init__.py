"""Rows become language-model samples: encode -> fit to length -> pack -> batch.

Packing makes a source of documents into a source of full rows before any sampling, so the order
never knows what a sample is.
"""
