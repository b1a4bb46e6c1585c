PYTHON ?= python3
BIN := .venv/bin
PYTEST_ON_2_CORES := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: run test test-slow lint docs ndif-up ndif-down

run: .venv/installed
	$(BIN)/trace-remote study openai-community/gpt2 -n 10

test: .venv/installed
	$(PYTEST_ON_2_CORES) -m "not slow"

# The docstrings' examples share one model and one store, so they run in one process.
test-slow: .venv/installed
	$(PYTEST_ON_2_CORES) -m slow --ignore tests/test_tutorial.py
	$(BIN)/pytest --doctest-modules trace_remote tests/test_tutorial.py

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

ndif-up: .venv/installed
	$(BIN)/python tests/ndif_server/control.py up

ndif-down: .venv/installed
	$(BIN)/python tests/ndif_server/control.py down

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=...")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
