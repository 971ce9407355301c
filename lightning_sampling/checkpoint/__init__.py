"""The position in the data: who holds it, and how it is saved."""
