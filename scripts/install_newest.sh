#!/usr/bin/env bash
# Usage: install_newest.sh DIRECTORY
# Create a virtual environment in DIRECTORY with the newest releases that pip can install.
set -euo pipefail
cd "$(dirname "$0")/.."
environment=$1

"${PYTHON:-python3}" -m venv "$environment"
"$environment/bin/python" -m pip install --quiet --no-compile \
    ".[all]" torchvision torchinfo safetensors scipy pytest hypothesis
# A check writes no bytecode, so compile the modules that it imports, once.
unset PYTHONDONTWRITEBYTECODE
TF_CPP_MIN_LOG_LEVEL=3 "$environment/bin/python" -c "import tensorflow, keras"
"$environment/bin/python" -c "import torch._dynamo, torchvision, matplotlib.pyplot, pytest, hypothesis"
