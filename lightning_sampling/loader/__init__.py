"""Turn a position into batches: make tasks, read them in workers, and collate the samples."""
