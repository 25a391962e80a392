PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint benchmarks benchmarks-gpu

demo: $(VENV)/.installed
	$(BIN)/specdyn demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

benchmarks: $(VENV)/.installed-benchmarks
	PYTHONPATH=benchmarks $(BIN)/python -m everything --csv data/results/benchmarks.csv
	$(BIN)/python benchmarks/snapshot.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/walks.py
	$(BIN)/python benchmarks/diagnostics.py
	$(BIN)/python benchmarks/james_stein.py
	$(BIN)/python benchmarks/nullspace.py

benchmarks-gpu: $(VENV)/.installed-benchmarks
	$(BIN)/python benchmarks/snapshot.py --device cuda --models resnet50 gpt2 --random

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e ".[$*]"
	touch $@
