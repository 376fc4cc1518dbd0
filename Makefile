PYTHON ?= python3
BIN := .venv/bin
# Two test processes share the cores, so each computes on one thread.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2

.PHONY: install demo test test-all lint

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/orchestrator run sweeps/quickstart.yaml

test: install
	$(PYTEST) --dist loadfile -m 'not slow'

test-all: install
	$(PYTEST) --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
