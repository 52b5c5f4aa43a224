PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# Paddle has no wheel for the newest Python.
INSTALLED = torch $$($(BIN)/python -c "import sys; print('paddle' * (sys.version_info < (3, 14)))") jax
BUILD_SITE = $(BIN)/python docs/make_site.py && $(BIN)/zensical build --clean --strict

.PHONY: env quick test test-gpu test-pythons test-floors test-deepspeed soak lint docs demo conformance table api bench

env: $(VENV)/.dev

# Each stamp stands for the extra of its name, so the demo does not wait for the tools of `dev`.
$(VENV)/.dev $(VENV)/.demo $(VENV)/.docs: $(VENV)/.%: pyproject.toml setup.py constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(PIP) --editable ".[$*]"
	touch $@

quick: lint
	$(BIN)/python -m pytest --numprocesses 2 --dist loadgroup --backend torch tests/core tests/conformance/test_scenarios.py

test: env
	$(BIN)/python -m pytest --numprocesses 2 --dist loadgroup

# With the interpreter that has the framework's build for the GPU, and hookcore's dependencies.
test-gpu:
	PYTHONPATH=core $(PYTHON) tests/on_gpu.py

soak: env
	$(BIN)/python tests/soak.py

# JAX has an environment of its own, because it needs a newer NumPy than hookcore does.
test-floors:
	$(PYTHON) -m venv .venv-floors/eager
	.venv-floors/eager/bin/pip install --quiet --constraint floors.txt --editable ".[torch,paddle,lightning,transformers,plots]" numpy==1.26.0 pytest pytest-timeout pytest-xdist hypothesis
	.venv-floors/eager/bin/python -m hookcore.conformance --backend torch --backend paddle --backend lightning --backend transformers
	.venv-floors/eager/bin/python -m pytest tests/backends/torch/hosts --ignore tests/backends/torch/hosts/test_trl.py
	$(PYTHON) -m venv .venv-floors/jax
	.venv-floors/jax/bin/pip install --quiet --constraint floors.txt --editable ".[jax]"
	.venv-floors/jax/bin/python -m hookcore.conformance --backend jax

PYTHONS ?= python3.12 python3.13 python3.14

# The file that is left out needs all three frameworks.
test-pythons:
	set -e; for python in $(PYTHONS); do \
		own=.venv-floors/$$($$python -c "import sys; print(sys.implementation.cache_tag)"); \
		$$python -m venv $$own; \
		$$own/bin/pip install --quiet --constraint constraints.txt --editable ".[torch,plots,system,probes,tensorboard,optuna]" pytest pytest-timeout pytest-xdist hypothesis ipykernel; \
		$$own/bin/python -m pytest --backend torch tests/core --ignore tests/core/test_foreign_weights.py; \
		$$own/bin/python -m hookcore.conformance --backend torch; \
	done

# DeepSpeed compiles a part of itself when it first runs, so it needs a C++ compiler.
test-deepspeed: env
	$(PIP) --no-deps --no-build-isolation --upgrade --target .venv-floors/deepspeed deepspeed einops hjson msgpack ninja py-cpuinfo
	PYTHONPATH=$(CURDIR)/.venv-floors/deepspeed PATH=$(CURDIR)/.venv-floors/deepspeed/bin:$$PATH $(BIN)/python -m pytest tests/backends/torch/hosts/test_ranks.py -k deepspeed

lint: env
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
	$(BUILD_SITE)

docs: $(VENV)/.docs
	$(BUILD_SITE)

demo: $(VENV)/.demo
	$(BIN)/python examples/digits.py $(INSTALLED)
	$(BIN)/python examples/kill_and_resume.py $(INSTALLED)

conformance: env
	$(BIN)/python -m hookcore.conformance

table: env
	$(BIN)/python docs/make_conformance.py $(ONLY)

api: env
	$(BIN)/python docs/make_api.py
	$(BIN)/python docs/make_hooks.py

# The peers get an environment of their own, so that tests cannot come to depend on them.
.venv-bench/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python -m pip install --quiet --upgrade pip
	.venv-bench/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[bench]"
	touch $@

bench: .venv-bench/.ready
	.venv-bench/bin/python benchmarks/run.py $(ONLY)
