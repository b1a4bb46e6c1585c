PYTHON ?= python3
BIN := .venv/bin
NDIF_PREFIX ?= .ndif
NDIF_ENV := $(abspath $(NDIF_PREFIX))/env
# conftest.py makes the groups, and puts the longest first.
PYTEST_ON_2_CORES := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder --durations 10
# The tests and the NDIF server start many processes, which should not each compile what they import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-slow test-long lint docs ndif-up ndif-down

run: .venv/installed
	$(BIN)/trace-remote study openai-community/gpt2 -n 10

test: .venv/installed
	$(PYTEST_ON_2_CORES) -m "not slow"

test-slow: .venv/installed
	$(PYTEST_ON_2_CORES) -m "slow and not long" --doctest-modules trace_remote tests/test_*.py

test-long: .venv/installed
	$(PYTEST_ON_2_CORES) -m long

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@# Ruff can ban an import, but not a method.
	@if grep -rnE --include='*.py' 'register_\w*hook|tracer\.stop\(|super\(\)|^class \w+\([^T]' trace_remote/engine; then \
		echo "Hooks, tracer.stop(), super() and a TypedDict that extends another fail on NDIF: keep them out of trace_remote/engine."; exit 1; fi

docs: .venv/installed
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning --doctree-dir build/doctrees docs build/site
	@echo "The manual: build/site/index.html"

ndif-up: .venv/installed $(NDIF_ENV)/bin/ndif
	$(BIN)/python tests/ndif_server/control.py up

ndif-down: .venv/installed
	$(BIN)/python tests/ndif_server/control.py down

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 14) or sys.exit("Python 3.14 or later is needed: make PYTHON=...")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@

$(NDIF_ENV)/bin/ndif:
	@command -v micromamba >/dev/null || { echo "The NDIF server is installed with micromamba: put it on PATH."; exit 1; }
	micromamba create -qy --no-pyc -p $(NDIF_ENV) -c conda-forge python=3.12 pip 'pytorch=2.13.0=cpu*' redis-server minio-server
	$(NDIF_ENV)/bin/pip install --quiet --no-compile 'ndif[api,ray]==0.1.2' nnsight==0.8.0 transformers==5.22.2
