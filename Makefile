VENV ?= .venv
BIN := $(VENV)/bin
PIP_INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# gpu-check installs nothing: it uses the virtual environment if there is one, and otherwise python3.
PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,python3)

.PHONY: run test lint gpu-check

run: $(VENV)/.core
	$(BIN)/python bench/embeddings.py nbit-device-with-spec --warmup_ms 50 --export-trace

test: $(VENV)/.development
	$(BIN)/python -m pytest

lint: $(VENV)/.development
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

gpu-check: export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu-check:
	$(PYTHON) -m kbench doctor --device cuda
	$(PYTHON) -m pytest -m gpu
	$(PYTHON) bench/peers/gpu.py

$(BIN)/python:
	python3 -m venv $(VENV)

$(VENV)/.core: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP_INSTALL) --editable .
	touch $@

$(VENV)/.development: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP_INSTALL) --editable '.[all]' ruff mypy import-linter
	touch $@
