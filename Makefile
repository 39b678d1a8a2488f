# `make demo` and `make test` set up all they need in .venv.
PYTHON ?= python3
DEVICE ?= cpu
# This folder holds the environments of `test-oldest` and `test-newest`, of several GB each.
ENVS ?= .venv
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt

# The linters use one core, so the tests start beside them.
MAKEFLAGS += --jobs=2
# pip leaves compiling to the first import, which must be free to keep its work.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test pytest lint benchmark test-oldest test-newest

demo: .venv/demo.installed
	$(BIN)/seqmill demo

test: lint pytest

# Tests of several processes often wait, so two cores have room for a third worker.
pytest: .venv/dev.installed
	$(BIN)/pytest --numprocesses 3 --dist worksteal

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The quick tests, with every dependency at its lower bound, and at its newest version.
test-oldest: $(ENVS)/oldest/bin/uv
	$(PYTHON) tests/lower_bounds.py > $(ENVS)/oldest/pins.txt
	$(call quick_tests,$(ENVS)/oldest,--constraints $(ENVS)/oldest/pins.txt)

test-newest: $(ENVS)/newest/bin/uv
	$(call quick_tests,$(ENVS)/newest,--upgrade)

define quick_tests
$(1)/bin/uv pip install --python $(1) $(2) --all-extras --requirements pyproject.toml --editable .
sed 's/#.*//' tests/quick.txt | xargs $(1)/bin/pytest
endef

$(ENVS)/%/bin/uv:
	$(PYTHON) -m venv $(ENVS)/$*
	$(ENVS)/$*/bin/python -m pip install --quiet uv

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
