PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
# A check writes no bytecode, and pip would compile it on one core.
COMPILE := $(BIN)/python -m compileall -qq -j 0
# Some libraries ship files for another Python version, which fail to compile.
COMPILE_LIBRARIES := $(COMPILE) -x '/tests/|/transformers/models/' .venv/lib || true

.PHONY: run test test-slow test-newest test-gpu system-packages bytecode lint docs benchmarks

run: .venv/installed
	$(BIN)/parity run

test:
	$(MAKE) --no-print-directory --jobs 2 lint system-packages bytecode
	$(BIN)/pytest --quiet --numprocesses 2 --dist worksteal -m "not slow and not gpu and not newest"

test-slow: bytecode
	$(BIN)/pytest --quiet --numprocesses 2 --dist worksteal -m "slow and not gpu"

test-newest: system-packages
	PYTHON=$(PYTHON) bash scripts/test_newest.sh

test-gpu: .venv/installed-dev
	$(BIN)/pytest --quiet -m gpu

system-packages:
	bash scripts/system_packages.sh

bytecode: .venv/installed-dev
	$(COMPILE) parity keras_side torch_side

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check --quiet .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed-dev
	$(BIN)/python -m scripts.generate_tables

benchmarks: .venv/installed-dev
	TF_CPP_MIN_LOG_LEVEL=3 $(BIN)/python -m benchmarks

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable ".[all]"
	$(COMPILE_LIBRARIES)
	touch $@

.venv/installed-dev: .venv/installed requirements-dev.txt
	$(INSTALL) --requirement requirements-dev.txt
	$(COMPILE_LIBRARIES)
	touch $@
