"""Write a .keras file as a folder that transformers loads."""

import argparse

import keras_llm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("source", help="a .keras file")
parser.add_argument("output", help="the folder to write")
parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"])
args = parser.parse_args()

keras_llm.from_pretrained(args.source).save_pretrained(args.output, dtype=args.dtype)
