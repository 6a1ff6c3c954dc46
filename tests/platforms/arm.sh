#!/bin/bash
# The kernels' tests on 64-bit Arm, under emulation. They take half an hour.
# Needs micromamba, and Debian's qemu-user and libc6-arm64-cross.
set -euo pipefail
home=$PWD/.venv/arm

if [ ! -e "$home/ready" ]; then
    micromamba create -q -y --platform linux-aarch64 -p "$home" -c conda-forge python=3.11
    .venv/bin/pip install -q uv  # pip cannot resolve for another platform
    .venv/bin/uv pip install -q --python .venv/bin/python --python-platform aarch64-manylinux_2_36 \
        --target "$home/lib/python3.11/site-packages" -c constraints.txt -r pyproject.toml \
        pytest hypothesis
    touch "$home/ready"
fi

tests() {
    NUMBA_CPU_NAME=$1 KERAS_BACKEND=jax THOROUGH=1 \
        qemu-aarch64 -cpu max,pauth=off,sve=off -L /usr/aarch64-linux-gnu \
        "$home/bin/python3.11" -m pytest -q -o faulthandler_timeout=0 "${@:2}"
}
self_check=tests/backends/test_platforms.py::test_every_kernel_passes_its_self_check
tests apple-m1 $self_check tests/backends/test_kernels.py tests/quantization/test_formats.py
tests cortex-a72 $self_check -k "q8 or q4 or q6_k or iq2_xs"  # it has no sdot
