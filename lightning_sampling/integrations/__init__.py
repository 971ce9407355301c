"""The adapters for Lightning, Fabric, Accelerate and the Hugging Face Trainer."""
