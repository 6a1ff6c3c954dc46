"""What the notebooks share. It is installed so that each needs no other file, and is not stable."""

from keras_llm.tutorial.lesson import Lesson, same, show_maps, to_numpy, tokenizer_files
from keras_llm.tutorial.stand_ins import TINY, stand_in

__all__ = ["TINY", "Lesson", "same", "show_maps", "stand_in", "to_numpy", "tokenizer_files"]
