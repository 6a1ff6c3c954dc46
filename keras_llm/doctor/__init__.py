"""`keras-llm doctor`: what is installed, and whether every family computes right on it."""
