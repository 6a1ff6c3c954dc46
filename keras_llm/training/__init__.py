"""Training: a tokenizer, a model from scratch, and a chat model from conversations."""
