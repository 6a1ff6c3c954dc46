"""How llama.cpp names and lays out a model in a GGUF file. No Keras is imported."""
