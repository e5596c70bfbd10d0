PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-slow test-gpu lint

demo: $(VENV)/installed
	$(BIN)/steelyard train examples/tickets/run.yaml --overwrite
	$(BIN)/python examples/tickets/compare.py HuggingFaceTB/SmolLM2-135M runs/tickets/model

test: $(VENV)/installed-dev
	$(BIN)/pytest --numprocesses 2

test-slow: $(VENV)/installed-dev
	$(BIN)/pytest -m slow

test-gpu: $(VENV)/installed-dev
	$(BIN)/pytest --numprocesses 8 tests/test_gpu.py
	$(BIN)/python -m benchmarks.gpu

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) torch
	$(PIP) --editable .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(PIP) --editable '.[dev]'
	touch $@
