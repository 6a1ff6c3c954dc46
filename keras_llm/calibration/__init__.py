"""`keras_llm.quantize`: a GGUF file that is as faithful as its bytes allow."""
