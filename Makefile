PYTHON ?= python3
VENV ?= .venv
PEERS ?= .venv-peers/bin/python

.PHONY: run test lint device

run: $(VENV)/.installed
	$(VENV)/bin/fmjax run configs/flights.toml

test: $(VENV)/.installed-dev
	$(VENV)/bin/python -m pytest -q -n auto --maxprocesses 4

lint: $(VENV)/.installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

$(VENV)/bin/pip:
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "fmjax needs Python 3.11 or later")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install -q -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install -q -e '.[dev]'
	touch $@ $(VENV)/.installed

# The XLA paths on JAX's default device, then their speed beside PyTorch's on the same.
device: $(VENV)/.installed-dev
	$(VENV)/bin/python -m pytest -q tests/test_forms.py tests/test_device.py
	$(VENV)/bin/python experiments/benchmark/run.py --peers $(PEERS) --device
