name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        target: [lint, test-jax, browser llama.cpp test-torch, test-tensorflow]
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu # Torch without CUDA
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: make ${{ matrix.target }}

  # What differs between systems: the kernels, the files, and a newcomer's first steps.
  system:
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
        backend: [jax, torch]
    env:
      KERAS_BACKEND: ${{ matrix.backend }}
      KERAS_TORCH_DEVICE: cpu # a hosted Mac shows a GPU that it cannot use
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: pip install --constraint constraints.txt ".[serve,torch]" pytest hypothesis
      - run: python tests/platforms/first_steps.py HuggingFaceTB/SmolLM2-135M-Instruct
      - run: python -m pytest -q tests/backends/test_kernels.py tests/backends/test_platforms.py
