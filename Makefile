# Each target makes and fills .venv by itself.
PYTHON ?= python3
# The torch to try first. Where a platform lacks it, pip takes any that pyproject.toml allows.
TORCH ?= torch==2.13.0
BIN := .venv/bin
# What installs the extras, such as "uv pip install".
INSTALL ?= $(BIN)/pip install
# Each process imports every library, so there are no more of them than cores.
PYTEST := $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal --durations 25

.PHONY: demo quick test lint bench gpu

demo: .venv/has-base
	$(BIN)/distill fit cartpole --goal safe -o controller.json
	$(BIN)/distill certify controller.json --margin 0.05
	$(BIN)/distill export controller.json -o controller.h

quick: .venv/has-test
	$(PYTEST) -m "not slow"

test: .venv/has-test
	$(PYTEST)

lint: .venv/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/has-bench
	@$(BIN)/python -m benchmarks $(ONLY)

gpu: .venv/has-pytest
	@$(BIN)/python -m benchmarks.gpu

.venv/has-base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade pip
	$(BIN)/python -c "import torch" 2>/dev/null || $(BIN)/pip install --quiet "$(TORCH)" || true
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/has-pytest .venv/has-test .venv/has-bench: .venv/has-%: .venv/has-base
	$(INSTALL) --quiet --editable ".[$*]"
	touch $@
