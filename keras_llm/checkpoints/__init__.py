"""Hugging Face checkpoints: finding them, and moving tensors between them and Keras."""
