PYTHON ?= python3
PYTHON312 ?= python3.12
BIN := .venv/bin
BACKENDS := torch jax tensorflow
TESTS := $(BACKENDS:%=test-%)
JOBS := $(TESTS)

.PHONY: demo test quick sample lint thorough differential fuzz notebooks docs benchmark benchmark-gpu gpu-report test-oldest test-cuda test-windows test-arm clients browser llama.cpp bytecode tensorflow-by-file $(TESTS)

# The demo has an environment of its own, with only what a plain `pip install .` brings.
demo: .venv-demo/ready
	.venv-demo/bin/keras-llm generate HuggingFaceTB/SmolLM2-135M-Instruct \
		"The capital of France is" --temperature 0 --max-new-tokens 40

# Torch has about as much to do as the other two together, so it must start first.
test: bytecode browser llama.cpp
	OMP_WAIT_POLICY=PASSIVE $(MAKE) --jobs=2 --output-sync --keep-going $(JOBS) lint

$(TESTS): test-%: .venv/ready
	KERAS_BACKEND=$* $(BIN)/python -m pytest -q

# Many tests start a process, which would compile the source again where Python may not cache it.
bytecode: .venv/ready
	$(BIN)/python -m compileall -q keras_llm

# It judges the GGUF files. Without it those tests skip.
llama.cpp: .venv/ready
	-test -e .venv/llama.cpp/bin/llama-server || \
		micromamba create -q -y -p "$$PWD/.venv/llama.cpp" -c conda-forge "llama.cpp=9222=cpu*"

APT = [ "$$(id -u)" = 0 ] && apt-get update -qq && apt-get install -y -qq >/dev/null

# Debian has no geckodriver.
browser: .venv/ready
	-command -v chromedriver || { $(APT) chromium chromium-driver; }
	-command -v firefox || { $(APT) firefox-esr; }
	-command -v geckodriver || test -e .venv/geckodriver/bin/geckodriver || \
		micromamba create -q -y -p "$$PWD/.venv/geckodriver" -c conda-forge geckodriver
	-cd tests/web && npm install --silent --no-package-lock --ignore-scripts

quick:
	OMP_WAIT_POLICY=PASSIVE $(MAKE) --jobs=2 --output-sync --keep-going lint sample

# Torch compiles nothing, so it is the quickest backend to test on.
sample: bytecode
	KERAS_BACKEND=torch $(BIN)/python -m pytest -q --quick --numprocesses 2

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The whole matrix of families, formats and backends, which `test` samples.
thorough:
	THOROUGH=1 $(MAKE) test JOBS="test-jax test-torch tensorflow-by-file"

NO_TESTS := 5

# TensorFlow never unloads a compiled program, and Linux limits how many one process can map.
tensorflow-by-file: .venv/ready
	for file in $$(find tests -name 'test_*.py'); do \
		KERAS_BACKEND=tensorflow $(BIN)/python -m pytest -q $$file || [ $$? = $(NO_TESTS) ] || failed=1; \
	done; exit $${failed:-0}

differential: .venv/ready
	RANDOM_CONFIGS=1000 KERAS_BACKEND=$${KERAS_BACKEND:-torch} $(BIN)/python -m pytest -q tests/families/test_differential.py

# Each parser gets three minutes and 4 GB.
fuzz: .venv/ready
	ulimit -d 4000000; FUZZ_SECONDS=180 KERAS_BACKEND=torch $(BIN)/python -m pytest -q -s tests/test_fuzz.py

notebooks: .venv/ready
	for backend in $(BACKENDS); do \
		ALL_NOTEBOOKS=1 KERAS_BACKEND=$$backend $(BIN)/python -m pytest -q tests/tutorial/test_notebooks.py || exit; \
	done

# Real agents, which get a network that has only our server. They take 1 GB, and need Linux.
clients: .venv/ready
	$(PYTHON) -m venv .venv/clients/python
	.venv/clients/python/bin/pip install --quiet -r tests/serving/clients/requirements.txt
	cp tests/serving/clients/package.json .venv/clients
	cd .venv/clients && npm install --silent --no-package-lock --ignore-scripts
	CLIENTS=.venv/clients KERAS_BACKEND=torch unshare --map-root-user --net \
		$(BIN)/python tests/serving/clients/offline.py \
		$(BIN)/python -m pytest -q tests/serving/test_real_clients.py

# Windows' Python under Wine, and Arm's under QEMU. Each script names what it needs.
test-windows test-arm: test-%: .venv/ready
	tests/platforms/$*.sh

docs: .venv/ready
	$(BIN)/mkdocs build --strict

benchmark: .venv/ready
	$(BIN)/python -m benchmarks

# In the environment that you have, whose JAX and Torch match the driver.
benchmark-gpu:
	$(PYTHON) -m benchmarks gpu --backends jax torch

gpu-report:
	$(PYTHON) -m benchmarks.gpu_report

# The quick tests at other versions. Each needs Python 3.12, and downloads a Torch of several GB.
test-oldest test-cuda: test-%: .venv-%/ready
	for backend in $(if $(filter oldest,$*),$(BACKENDS),jax torch); do \
		KERAS_BACKEND=$$backend .venv-$*/bin/python -m pytest -q -m "not slow or compiles" || exit; \
	done

.venv-oldest/ready .venv-cuda/ready: .venv-%/ready: pyproject.toml constraints/%.txt
	$(PYTHON312) -m venv .venv-$*
	.venv-$*/bin/pip install --quiet --constraint constraints/$*.txt \
		--editable ".[dev,onnx,verify,$(if $(filter oldest,$*),tensorflow,cuda)]"
	touch $@

.venv-demo/ready: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --editable .
	touch $@

# pip would compile on one core, and the packages' own tests too.
.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".[dev,onnx,tensorflow,verify]"
	-$(BIN)/python -m compileall -qq -j 0 -x '/tests?/' .venv/lib
	touch $@
