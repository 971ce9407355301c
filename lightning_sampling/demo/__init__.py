"""The models and data behind the training command. They are examples, and not public names."""
