PYTHON ?= python3
BIN := .venv/bin
# Two test processes share the cores, so each computes on one thread.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2
# Two environments with the oldest supported versions, each with one framework.
export OLDEST ?= build/oldest
# Runs tests on two simulated H100s, in the environment build/$(1).
on_simulated_gpus = PYTHONPATH=$(CURDIR) PATH=$(CURDIR)/build/$(1)/bin:$$PATH OMP_NUM_THREADS=1 \
  ORCHESTRATOR_SIMULATED_GPU_CACHE=build/$(1)/compiled python -m orchestrator.simulated_gpu --gpu H100 --count 2 -- \
  python -m pytest -n 2 --dist loadfile tests/simulated_gpu tests/backends/test_gpu.py

.PHONY: install install-oldest install-gpu-sim install-gpu-sim-newest demo test test-gpu-sim test-all lint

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

install-gpu-sim: build/gpu-sim/installed

install-gpu-sim-newest: build/gpu-sim-newest/installed

# Only torch's CUDA build is installed, without its 2 GB of NVIDIA's libraries. All else is found in .venv.
build/gpu-sim/installed build/gpu-sim-newest/installed: build/%/installed: constraints-%.txt | .venv/installed
	$(BIN)/python -m venv --without-pip $(@D)
	$(BIN)/pip --python $(@D)/bin/python install --quiet --no-deps --no-compile --requirement $<
	$(BIN)/python -c 'import site; print(*site.getsitepackages())' > $$(echo $(@D)/lib/*/site-packages)/development.pth
	touch $@

demo: install
	$(BIN)/orchestrator run sweeps/quickstart.yaml

test: install
	$(PYTEST) --dist loadfile -m 'not slow'

# It needs a C++ compiler. With no network, run `make install-gpu-sim` first.
test-gpu-sim: install-gpu-sim
	$(call on_simulated_gpus,gpu-sim) -m '(gpu or simulated_gpu) and not slow'

# With no network, run `make install-oldest install-gpu-sim install-gpu-sim-newest` first.
# Without the first, its tests skip, saying so.
test-all: install
	-$(MAKE) install-oldest
	$(PYTEST) --dist loadfile
	$(MAKE) install-gpu-sim install-gpu-sim-newest
	$(call on_simulated_gpus,gpu-sim) -m 'gpu or simulated_gpu'
	$(call on_simulated_gpus,gpu-sim-newest) -m 'gpu or simulated_gpu'

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
