#!/bin/bash
# Installs the package into Windows' Python, and runs first_steps.py there under Wine.
# Needs micromamba, and Debian's wine, wine64 and binutils-mingw-w64-x86-64.
set -euo pipefail
home=$PWD/.venv/windows
export WINEPREFIX=$home/wine WINEDEBUG=-all
# Wine's own C runtime lacks what NumPy and JAX call. Microsoft's comes with conda's Python.
export WINEDLLOVERRIDES="winedbg.exe=d;ucrtbase,msvcp140,msvcp140_1,msvcp140_2,vcruntime140,vcruntime140_1=n,b"
export KMP_AFFINITY=disabled  # Torch's OpenMP would ask Wine about NUMA

install() {
    .venv/bin/uv pip install -q --python .venv/bin/python --python-platform windows \
        --target "$home/python/Lib/site-packages" -c constraints.txt "$@"
}

if [ ! -e "$home/ready" ]; then
    # From 3.12 on, Python asks WMI for the platform, which Wine 8 does not survive.
    micromamba create -q -y --platform win-64 -p "$home/python" -c conda-forge python=3.11
    wine winecfg -v win10
    # Rust's wheels take their random numbers from a library that Wine 8 lacks.
    printf 'EXPORTS\nProcessPrng=advapi32.SystemFunction036\n' > "$home/random.def"
    x86_64-w64-mingw32-ld --shared -e 0 -o "$home/python/bcryptprimitives.dll" "$home/random.def"
    .venv/bin/pip install -q uv  # pip cannot resolve for another platform
    install -r pyproject.toml --extra serve --extra torch
    .venv/bin/hf download HuggingFaceTB/SmolLM2-135M-Instruct --local-dir "$home/model" \
        --include "*.json" --include "model.safetensors" > /dev/null
    touch "$home/ready"
fi

install --no-deps --reinstall .
for backend in jax torch; do
    # Under Wine, Python starts only if its streams are pipes.
    : | KERAS_BACKEND=$backend wine "$home/python/python.exe" tests/platforms/first_steps.py \
        "Z:$home/model" 2>&1 | cat
done
