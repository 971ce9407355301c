"""A source's config becomes rows: load -> limit -> filter -> map -> hold out."""
