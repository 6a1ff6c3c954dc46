"""Save a Hugging Face checkpoint, with its tokenizer, as one .keras file."""

import argparse

import keras_llm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("source", help="a Hub id or a Hugging Face folder")
parser.add_argument("output", help="the .keras file to write")
parser.add_argument("--dtype", default="auto", choices=["auto", "float32", "bfloat16", "float16"])
args = parser.parse_args()

keras_llm.from_pretrained(args.source, dtype=args.dtype).save(args.output)
