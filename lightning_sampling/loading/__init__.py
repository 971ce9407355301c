"""From a position to batches: tasks, reading them in workers, and collation."""
