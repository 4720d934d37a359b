PYTHON ?= python3
VENV ?= .venv
# The tested release where there is no NVIDIA GPU, and the newest where there is one.
TORCH ?= $(if $(shell command -v nvidia-smi),torch,torch==2.13.0)
BIN := $(VENV)/bin

.PHONY: demo test lint gpu

demo: $(VENV)/.library
	$(BIN)/turboquant-hf demo

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Checks and times everything with the Python at hand. It installs and downloads nothing.
OUT ?= runs
gpu:
	$(PYTHON) -m turboquant_hf selftest
	$(PYTHON) -m pytest -q -n 8 tests/test_kernels.py tests/test_encoders.py tests/test_generation.py tests/test_families.py tests/test_storage.py \
		tests/test_sequences.py tests/test_sharing.py tests/test_replay.py
	$(PYTHON) -m turboquant_hf bench --quick --output $(OUT)/bench
	$(PYTHON) -m turboquant_hf bench --suite host --output $(OUT)/host

$(VENV)/.library: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q "$(TORCH)"
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.dev: $(VENV)/.library
	$(BIN)/pip install -q -e ".[dev]"
	touch $@
