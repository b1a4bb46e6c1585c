PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint ndif-up ndif-down

run: .venv/installed
	$(BIN)/trace-remote study openai-community/gpt2 -n 10

test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

ndif-up: .venv/installed
	$(BIN)/python tests/ndif_server/control.py up

ndif-down: .venv/installed
	$(BIN)/python tests/ndif_server/control.py down

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=...")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
