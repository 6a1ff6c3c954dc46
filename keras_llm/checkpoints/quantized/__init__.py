"""Safetensors checkpoints that hold codes and scales. Each reader presents them as matrices."""
