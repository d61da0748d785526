#!/usr/bin/env bash
# Run the smoke tests on the newest torch, in a temporary environment of several GB.
# To skip the installation, set NEWEST_ENVIRONMENT to a directory from install_newest.sh.
set -euo pipefail
cd "$(dirname "$0")/.."

environment=${NEWEST_ENVIRONMENT:-}
if [ -z "$environment" ]; then
    environment=$(mktemp -d)
    trap 'rm -rf "$environment"' EXIT
    bash scripts/install_newest.sh "$environment"
fi

"$environment/bin/python" -m pip list 2> /dev/null | grep -E '^(torch|torchvision|tensorflow|keras) '
# Other test modules import libraries that this environment lacks, so they are not collected.
smoke_modules=$(grep -rl --include='test_*.py' 'pytest\.mark\.smoke' tests)
# Without PYTHONPATH, a preloaded process would mix the installed packages with the checkout's.
PYTHONPATH=$PWD "$environment/bin/python" -m pytest --quiet -p no:cacheprovider \
    -m "smoke or newest" tests/newest $smoke_modules
