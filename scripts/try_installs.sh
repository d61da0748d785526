#!/usr/bin/env bash
# Install the package as a user would, outside the checkout, and try each job with only its extra.
# It needs pyenv with Python 3.10, 3.11 and 3.12. The git URL gives the last commit.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
"$root/.venv/bin/python" -m build --wheel --no-isolation --outdir "$work" "$root" > /dev/null
wheel=$(echo "$work"/*.whl)
cd "$work"

page() {  # Run the Python examples of a page of the docs.
    sed -n '/^```python/,/^```$/{/^```/d;p}' "$root/$1" | sed "${2:-}" > example.py
    python example.py > /dev/null 2> errors.txt || { cat errors.txt; exit 1; }
}

without_frameworks() {
    parity --version
    parity replay --values "3 2 4" --like all --html page.html --plot figure.png | sed -n 1p
    parity translate --to lightning | sed -n 1p
}

with_keras() {
    python -c "import importlib.util; assert not importlib.util.find_spec('torch')"
    parity record --out keras.json --overwrite
}

with_both() {
    parity run | sed -n 1p
    parity check "$root"/tests/checks/scripts/pairs/checkpoint_file/train_{keras,torch}.py | sed -n 1p
    # The tutorial's fixes are for Keras 3. Keras 2 keeps another variance, and the check says so.
    page docs/check-port.md "$(python -c 'from importlib.metadata import version as v
print("/assert_passed/d" if v("keras") < "3" else "")')"
}

with_torch() {
    parity verify keras.json | sed -n 1p
    page README.md
    page docs/check-stopper.md
    page docs/stopper.md '/lightning\|transformers/d'
}

from_each_source() {  # The jobs to try, the extra, and further requirements.
    for source in "file://$wheel" "git+file://localhost$root"; do
        pip uninstall --quiet --yes stop-parity 2> /dev/null
        pip install --quiet --no-compile "stop-parity$2 @ $source" "${@:3}"
        "$1"
    done
}

try() {  # Python, the requirements for torch and TensorFlow, and further pins.
    echo "== Python $*"
    rm -rf env
    "$(pyenv prefix "$1")/bin/python" -m venv env
    source env/bin/activate
    from_each_source without_frameworks "" "${@:4}"
    from_each_source with_keras "[keras]" "${@:3}"
    from_each_source with_both "[all]" "${@:2}"
    pip uninstall --quiet --yes tensorflow keras
    from_each_source with_torch "[torch]" "$2" "${@:4}"
    pip install --quiet pytest hypothesis
    (cd "$root" && python -m pytest --quiet -p no:cacheprovider -k "not lightning and not peft" \
        tests/torch_side/test_{conventions,distributed,interruptions,modules,resume,stopper}.py)
    pip list 2> /dev/null | grep -i '^torch '
    deactivate
}

lowest=$(sed -n '/^dependencies/,/^]/s/ *"\(.*\)>=\(.*\)",/\1==\2/p' "$root/pyproject.toml")
for target in ${@:-3.11 3.10 3.12 lowest}; do
    if [ "$target" = lowest ]; then
        try 3.10 torch==2.6.0 tensorflow==2.15.0 $lowest
    else
        try "$target" torch==2.13.0 tensorflow
    fi
done
