PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Few of the installed modules are ever imported, so compiling them all would waste a minute.
PIP := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
MINIMUM_VENV ?= .venv-minimum
MINIMUM_TORCH ?= $(shell sed -n 's/^torch==//p' constraints-minimum.txt)
MINIMUM_PIP := $(MINIMUM_VENV)/bin/python -m pip install --quiet --constraint $(MINIMUM_VENV)/constraints.txt
UNSLOTH_VENV ?= .venv-unsloth
UNSLOTH_PIP := $(UNSLOTH_VENV)/bin/python -m pip install --quiet --constraint constraints-unsloth.txt

.PHONY: demo test test-minimum test-unsloth test-slow test-gpu lint

# These compare with references on the CPU, so a machine's GPU is hidden from them.
test test-minimum test-slow: export CUDA_VISIBLE_DEVICES = -1

demo: $(VENV)/installed
	$(BIN)/steelyard train examples/tickets/run.yaml --overwrite
	$(BIN)/python examples/tickets/compare.py HuggingFaceTB/SmolLM2-135M runs/tickets/model

test: $(VENV)/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal
	$(BIN)/pytest --numprocesses 2 tests/simulated

test-minimum:
	$(PYTHON) -m venv $(MINIMUM_VENV)
	sed 's/^torch==.*/torch==$(MINIMUM_TORCH)/' constraints-minimum.txt > $(MINIMUM_VENV)/constraints.txt
	$(MINIMUM_PIP) torch
	$(MINIMUM_PIP) --editable '.[dev]'
	$(MINIMUM_VENV)/bin/pytest --numprocesses 2

test-unsloth:
	$(PYTHON) -m venv $(UNSLOTH_VENV)
	$(UNSLOTH_PIP) torch
	$(UNSLOTH_PIP) --editable '.[dev]'
	# Its other requirements serve GPUs, and some would replace torch.
	$(UNSLOTH_PIP) --no-deps unsloth unsloth_zoo
	UNSLOTH_DISABLE_STATISTICS=1 CUDA_VISIBLE_DEVICES= $(UNSLOTH_VENV)/bin/pytest -p unsloth tests/real_unsloth
	$(UNSLOTH_VENV)/bin/pytest --numprocesses 2 tests/model/test_unsloth.py tests/hf

test-slow: $(VENV)/installed-dev
	$(BIN)/pytest -m slow
	$(BIN)/pytest -m slow tests/simulated
	MORE_EXAMPLES=8 $(BIN)/pytest --numprocesses 2 tests/data/test_meaning_properties.py

test-gpu: $(VENV)/installed-dev
	$(BIN)/pytest --numprocesses 8 tests/test_gpu.py
	$(BIN)/pytest --numprocesses 8 -m '' tests/simulated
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
