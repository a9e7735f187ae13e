PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
LOWEST ?= build/lowest
# The tests' tensors are tiny, so processes of one thread use the cores far better than threads do.
ONE_THREAD := OMP_NUM_THREADS=1
IN_PARALLEL := --numprocesses logical --maxprocesses 4 --dist loadfile

.PHONY: demo test test-slow test-simulated test-lowest lint docs bench gpu

demo: $(VENV)/.has-core
	$(BIN)/pairspace demo

test: $(VENV)/.has-dev
	$(ONE_THREAD) $(BIN)/pytest $(IN_PARALLEL) -m "not slow" $(ARGS)

test-slow: $(VENV)/.has-dev
	$(ONE_THREAD) $(BIN)/pytest $(IN_PARALLEL) -m slow $(ARGS)

# The CUDA tests on a simulated GPU: a pytest plugin named fake_cuda, in the folder SIMULATOR.
test-simulated: $(VENV)/.has-dev
	PYTHONPATH=$(SIMULATOR) $(ONE_THREAD) $(BIN)/pytest -p fake_cuda $(IN_PARALLEL) -m "cuda and not real_gpu" $(ARGS)

# The tests again, in an environment of their own, with each dependency at the lowest version that we allow.
test-lowest:
	test -d $(LOWEST) || $(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/python -m pip install --quiet uv
	$(LOWEST)/bin/python tests/lowest_versions.py > $(LOWEST)/requirements.txt
	$(LOWEST)/bin/python -m uv pip install --compile-bytecode --python $(LOWEST) --requirements $(LOWEST)/requirements.txt --editable .
	$(ONE_THREAD) $(LOWEST)/bin/python -m pytest $(IN_PARALLEL) $(ARGS)

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The two pages of reference, from the code.
docs: $(VENV)/.has-core
	$(BIN)/python -m docs.generate

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)

# The CUDA tests and benchmarks. Once set up, it needs no network.
gpu: $(VENV)/.has-dev
	$(BIN)/python -m benchmarks.gpu

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".$(if $(filter core,$*),,[$*])"
	touch $@
