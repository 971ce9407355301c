"""From a plan to batches: samplers, the loader, collation, and the state that resumes them."""
