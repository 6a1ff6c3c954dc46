"""Text to tokens and back. Nothing here imports Keras."""

from keras_llm.text.tokenizer import Tokenizer

__all__ = ["Tokenizer"]
