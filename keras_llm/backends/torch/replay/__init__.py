"""A step is recorded once, and then replayed without Keras."""
