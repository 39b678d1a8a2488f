# `make demo` and `make test` set up all they need in .venv.
PYTHON ?= python3
DEVICE ?= cpu
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt

# The linters use one core, so the tests start beside them.
MAKEFLAGS += --jobs=2
# pip leaves compiling to the first import, which must be free to keep its work.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test pytest lint benchmark

demo: .venv/demo.installed
	$(BIN)/seqmill demo

test: lint pytest

pytest: .venv/dev.installed
	$(BIN)/pytest --numprocesses 2 --dist worksteal

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# make benchmark DATA=folder/that/holds/multi30k [DEVICE=cuda]
benchmark: .venv/dev.installed
	$(BIN)/python benchmarks/peers.py "$(DATA)" --device $(DEVICE)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "seqmill needs Python 3.11 or later; try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv || { rm -rf .venv; exit 1; }

.venv/demo.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[demo]'
	touch $@

.venv/dev.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[demo,dev]'
	touch $@ .venv/demo.installed
