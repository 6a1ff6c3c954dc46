"""What a config amounts to: parameters, cache, memory and what fits. Nothing here imports Keras."""
