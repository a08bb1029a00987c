# Each target makes and fills .venv by itself.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo quick test lint bench

demo: .venv/has-base
	$(BIN)/distill fit cartpole --goal safe -o controller.json

quick: .venv/has-test
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow"

test: .venv/has-test
	$(BIN)/pytest -n 2 --dist worksteal

lint: .venv/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/has-bench
	@$(BIN)/python -m benchmarks $(ONLY)

.venv/has-base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade pip
	$(BIN)/python -c "import torch" 2>/dev/null || $(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/has-test .venv/has-bench: .venv/has-%: .venv/has-base
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
