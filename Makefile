PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: env test lint demo conformance bench

env: $(VENV)/.dev

$(VENV)/.dev: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(PIP) --editable ".[dev]"
	touch $@

test: env
	$(BIN)/python -m pytest --numprocesses 2

lint: env
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p .typing/1 .typing/2/hookcore
	ln -sfn ../../core .typing/1/hookcore
	ln -sfn ../../../backends .typing/2/hookcore/backends
	ln -sfn ../../../conformance .typing/2/hookcore/conformance
	$(BIN)/mypy

demo: env
	$(BIN)/python examples/digits.py torch paddle jax
	$(BIN)/python examples/kill_and_resume.py torch paddle jax

conformance: env
	$(BIN)/python -m hookcore.conformance
