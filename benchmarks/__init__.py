"""Measures keras_llm beside its peers. Run `python -m benchmarks --help`."""
