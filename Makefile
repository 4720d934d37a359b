PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint gpu before-gpu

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
GPU_TESTS := kernels encoders skipping prompts generation families masks small_parts storage sequences sharing replay enabling batching
gpu:
	$(PYTHON) -m turboquant_hf selftest
	$(PYTHON) -m pytest -q -n 8 -k "not cpu and not pipeline" $(GPU_TESTS:%=tests/test_%.py)
	$(PYTHON) -m turboquant_hf bench --quick --output $(OUT)/bench
	$(PYTHON) -m turboquant_hf bench --suite host --output $(OUT)/host

# With no GPU: every compiled kernel, and then some under a GPU host's libraries, which Python 3.15 has no builds of.
before-gpu: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist worksteal -m exhaustive
	python3.14 -m venv $(VENV)/host
	$(VENV)/host/bin/pip install -q "torch==2.11.*" "transformers==5.17.*" accelerate numba pydantic pytest-xdist ruamel.yaml tabulate
	PYTHONPATH=$(CURDIR) OMP_NUM_THREADS=1 $(VENV)/host/bin/python -m pytest -q -n 2 -m "" tests/test_gpu_budget.py tests/test_emulated_kernels.py tests/test_kernels.py \
		-k "(test_gpu_budget and sm_90 and not 256) or 2300 or emulated or (gpu and (default-72 or paper-2.5 or one_launch or notes or fixed_tables))"

$(VENV)/.library: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.dev: $(VENV)/.library
	$(BIN)/pip install -q -e ".[dev]"
	touch $@
