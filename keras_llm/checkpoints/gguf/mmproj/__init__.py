"""The mmproj file, in which llama.cpp keeps a model's vision tower."""
