"""ONNX with a KV cache, a chat page for it, and `convert` between checkpoint formats."""
