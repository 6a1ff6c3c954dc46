"""ONNX with a KV cache, and a chat page that runs it in the browser."""
