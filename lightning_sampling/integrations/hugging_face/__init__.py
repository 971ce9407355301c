"""The Hugging Face `Trainer`. This package is imported only once such a trainer is met."""
