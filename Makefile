# `make demo` and `make test` set up all they need in .venv. Choose the interpreter with PYTHON=/path/to/python.

VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
BIN := .venv/bin
ENVIRONMENT := .venv/.python-$(VERSION)
PACKAGE := .venv/.package
TOOLS := .venv/.tools
PIP := $(BIN)/python -m pip --disable-pip-version-check
# The pins are constraints, so that a CPU build of torch brings no CUDA libraries with it.
INSTALL := $(PIP) install --constraint requirements.lock --editable

.PHONY: demo test lint install environment lock

demo: $(PACKAGE)
	$(BIN)/fedct demo $(ARGS)

# Files run in their order: sorted by their number of tests, the few long studies would come last.
test: $(TOOLS)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile \
	  --no-loadscope-reorder $(ARGS)

lint: $(TOOLS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(TOOLS)

environment: $(ENVIRONMENT)

# An environment of the right version is kept, since it may hold the user's own build of torch.
recent = $(1) -c 'import sys; sys.exit(sys.version_info < tuple(map(int, "$(VERSION)".split("."))))' 2>/dev/null
$(ENVIRONMENT):
	@$(call recent,$(BIN)/python) && $(BIN)/python -m pip --version >/dev/null 2>&1 || { \
	  $(call recent,$(PYTHON)) || { \
	    echo "fedct needs Python $(VERSION), but $(PYTHON) gives: $$($(PYTHON) --version 2>&1)." >&2; \
	    echo "Install it, or name it, such as: make $(MAKECMDGOALS) PYTHON=/path/to/python" >&2; \
	    exit 1; }; \
	  $(PYTHON) -m venv --clear .venv; }
	@touch $@

$(PACKAGE): $(ENVIRONMENT) requirements.lock pyproject.toml
	$(INSTALL) .
	@touch $@

# Apart from the package, because one of the tests' libraries has to be compiled.
$(TOOLS): $(ENVIRONMENT) requirements.lock pyproject.toml
	$(INSTALL) '.[dev]'
	@touch $@ $(PACKAGE)

# Run this after changing the dependencies in pyproject.toml. It needs uv, and resolves for every platform
# at once. Pins stay as they are where they can: `make lock ARGS=--upgrade` renews them all.
lock:
	uv pip compile pyproject.toml --extra dev --universal --python-version $(VERSION) \
	  --quiet --no-annotate --custom-compile-command 'make lock' --output-file requirements.lock $(ARGS)
