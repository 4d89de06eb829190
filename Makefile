VENV ?= .venv
BIN := $(VENV)/bin
PIP_INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# gpu-check installs nothing: it uses the virtual environment if there is one, and otherwise python3.
PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,python3)

# The real servers that tests/load starts. Triton's wheel is for x86-64 Linux; elsewhere their tests skip.
SERVERS := $(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),triton transformers)

.PHONY: run test servers lint gpu-check

run: $(VENV)/.core
	$(BIN)/python bench/embeddings.py nbit-device-with-spec --warmup_ms 50 --export-trace

test: $(VENV)/.development servers
	$(BIN)/python -m pytest

servers: $(SERVERS:%=.venv-servers/%/.installed)

lint: $(VENV)/.development
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

gpu-check: export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu-check:
	@status=0; \
	$(PYTHON) -m kbench doctor --device cuda || status=1; \
	$(PYTHON) -m pytest -m gpu || status=1; \
	$(PYTHON) bench/peers/gpu.py || status=1; \
	exit $$status

$(BIN)/python:
	python3 -m venv $(VENV)

$(VENV)/.core: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP_INSTALL) --editable .
	touch $@

$(VENV)/.development: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP_INSTALL) --editable '.[all]' ruff mypy import-linter
	touch $@

.venv-servers/%/.installed: tests/load/servers/%.txt
	python3 -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement $<
	$(if $(filter transformers,$*),HF_HUB_DISABLE_TELEMETRY=1 $(@D)/bin/python tests/load/servers/fetch_model.py $(@D)/models)
	touch $@
