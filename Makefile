PYTHON ?= python3
BIN := .venv/bin
# Two test processes share the cores, so each computes on one thread.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2
# Two environments with the oldest supported versions, each with one framework.
export OLDEST ?= build/oldest

.PHONY: install install-oldest demo test test-all lint

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

install-oldest: $(OLDEST)/torch/installed $(OLDEST)/tensorflow/installed

# Only the dependencies stay: the tests install the package.
$(OLDEST)/%/installed: pyproject.toml constraints-oldest.txt | $(OLDEST)/%/bin/pip
	$(@D)/bin/pip install --quiet --constraint constraints-oldest.txt hatchling hypothesis pytest pytest-timeout
	$(@D)/bin/pip install --quiet --constraint constraints-oldest.txt --no-build-isolation '.[$*]'
	$(@D)/bin/pip uninstall --quiet --yes scaling-orchestrator
	touch $@

# conda-forge has old torch for CPUs. Without micromamba, pip takes PyPI's, with gigabytes of CUDA.
$(OLDEST)/torch/bin/pip:
	if command -v micromamba; then micromamba create --quiet --yes --prefix $(abspath $(OLDEST))/torch --channel conda-forge \
	  python=3.11 pip 'pytorch=*=cpu_generic*' $$(sed -nE 's/^torch/pytorch/; /^(pytorch|numpy)==/p' constraints-oldest.txt); \
	else $(PYTHON) -m venv $(OLDEST)/torch; fi

$(OLDEST)/tensorflow/bin/pip:
	$(PYTHON) -m venv $(OLDEST)/tensorflow

demo: install
	$(BIN)/orchestrator run sweeps/quickstart.yaml

test: install
	$(PYTEST) --dist loadfile -m 'not slow'

# With no network, run `make install-oldest` first. Otherwise its tests skip, saying so.
test-all: install
	-$(MAKE) install-oldest
	$(PYTEST) --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
