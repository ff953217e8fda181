PYTHON ?= python3
VENV ?= .venv
PEERS ?= .venv-peers/bin/python
# Requirements to install beside fmjax's own, such as exact versions.
PINS ?=
PYTEST = $(VENV)/bin/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal
EXAMPLES = tests/test_docs.py tests/test_experiments.py

.PHONY: run test examples lint docs fuzz device

run: $(VENV)/.installed
	$(VENV)/bin/fmjax run configs/flights.toml

# Many tests start a process, which would compile the package again wherever Python writes no bytecode.
test: $(VENV)/.installed-dev
	$(VENV)/bin/python -m compileall -q fmjax
	$(PYTEST) $(addprefix --ignore ,$(EXAMPLES))

# The examples in the manual and the docstrings, the notebooks and the studies.
examples: $(VENV)/.installed-dev
	$(PYTEST) $(EXAMPLES)

lint: $(VENV)/.installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

# The manual and the API reference, in build/docs/. Any warning is an error.
docs: $(VENV)/.installed-dev
	$(VENV)/bin/sphinx-build -q -W --keep-going docs build/docs

# The property tests and fuzzers, on many new examples.
fuzz: $(VENV)/.installed-dev
	$(VENV)/bin/python -m pytest -q -n auto -m hypothesis --hypothesis-profile long

$(VENV)/bin/pip:
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14) and "fmjax needs Python 3.14 or later")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install -q -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install -q -e '.[dev]' $(PINS)
	touch $@ $(VENV)/.installed

# The tests with an accelerator as JAX's default device, then its speed beside PyTorch's.
device: $(VENV)/.installed-dev
	$(VENV)/bin/python -m pytest -q -n auto --maxprocesses 12
	$(VENV)/bin/python experiments/benchmark/run.py --peers $(PEERS) --device
