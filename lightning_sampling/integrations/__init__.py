"""Lightning's DataModule and callbacks, and Fabric. Nothing else knows their layout."""
