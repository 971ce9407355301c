"""Code that the `train`, `preview` and `prepare` commands share."""
