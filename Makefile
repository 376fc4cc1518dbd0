PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-all lint

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/orchestrator run sweeps/quickstart.yaml

test: install
	$(BIN)/pytest -n 2 --dist loadfile -m 'not slow'

test-all: install
	$(BIN)/pytest -n 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
