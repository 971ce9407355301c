"""Track a run's position in the data, save and restore it, and exchange it between ranks."""
