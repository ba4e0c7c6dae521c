PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

SCRIPTS = $(shell grep -rlE '^\#!.*(ba)?sh$$' .ci docker launch)

.PHONY: install train docs gpu test test-unit test-slow test-cluster test-install lint lint-launch

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[dev]"
	$(BIN)/python -m compileall -q trainer
	touch $@

train: $(INSTALLED)
	$(BIN)/trainer train digits $(ARGS)

# It installs nothing, so that it works offline and in an image that has its own torch.
gpu:
	$(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON)) benchmarks/gpu.py $(ARGS)

docs: $(INSTALLED)
	$(BIN)/python tools/config_reference.py

test: $(INSTALLED)
	$(BIN)/pytest -n $(JOBS) --dist loadfile -m "not install and not slow and not cluster" $(ARGS)

test-unit: $(INSTALLED)
	$(BIN)/pytest -n $(JOBS) --dist loadfile tests/unit $(ARGS)

test-slow: $(INSTALLED)
	$(BIN)/pytest -n $(JOBS) --dist loadgroup -m slow $(ARGS)

test-cluster: $(INSTALLED)
	$(BIN)/pytest -m cluster $(ARGS)

test-install: $(INSTALLED)
	$(BIN)/pytest -m install $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lint-launch: $(INSTALLED)
	shellcheck $(SCRIPTS)
	$(BIN)/hadolint Dockerfile
	docker-compose --file launch/compose.yaml --profile cuda config --quiet
	$(BIN)/kubernetes-validate --strict launch/kubernetes-job.yaml
