"""The adapter for the Hugging Face `Trainer`, which is imported only once such a trainer is met."""
