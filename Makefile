PYTHON ?= python3
BIN := .venv/bin
BACKENDS := jax torch tensorflow
TESTS := $(BACKENDS:%=test-%)

.PHONY: demo test quick lint benchmark $(TESTS)

# The demo has an environment of its own, with only what a plain `pip install .` brings.
demo: .venv-demo/ready
	.venv-demo/bin/keras-llm generate HuggingFaceTB/SmolLM2-135M-Instruct \
		"The capital of France is" --temperature 0 --max-new-tokens 40

test: lint
	$(MAKE) --jobs=2 --output-sync --keep-going $(TESTS)

$(TESTS): test-%: .venv/ready
	KERAS_BACKEND=$* $(BIN)/python -m pytest -q

# Torch compiles nothing, so it is the quickest backend to test on.
quick: lint
	KERAS_BACKEND=torch $(BIN)/python -m pytest -q -m "not slow"

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: .venv/ready
	$(BIN)/python -m benchmarks

.venv-demo/ready: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --editable .
	touch $@

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev,tensorflow,verify]"
	touch $@
