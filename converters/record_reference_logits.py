"""Record what transformers computes for a checkpoint, for `keras-llm verify --reference`."""

import argparse
from pathlib import Path

from keras_llm import verify

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("source", help="a Hub id or a Hugging Face folder")
parser.add_argument("output", type=Path, help="the .safetensors file to write")
parser.add_argument("--length", type=int, default=verify.LENGTH, help="the number of tokens")
args = parser.parse_args()

reference = verify.record(args.source, length=args.length)
reference.save(args.output)
print(f"Recorded transformers {reference.transformers_version} in {args.output}")
