# `make demo` and `make test` set up all they need in .venv. Choose the interpreter with PYTHON=python3.12.

PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
TORCH := torch==2.13.0

.PHONY: demo test lint install lock

demo: $(INSTALLED)
	$(BIN)/fedct demo $(ARGS)

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

# The pins are constraints, so that a CPU build of torch brings no CUDA libraries with it.
$(INSTALLED): requirements.lock pyproject.toml
	@$(BIN)/python -m pip --version >/dev/null 2>&1 || { \
	  $(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
	    echo "fedct needs Python 3.11 or later, but $(PYTHON) gives: $$($(PYTHON) --version 2>&1)." >&2; \
	    echo "Install a newer one and name it, such as: make $(MAKECMDGOALS) PYTHON=python3.12" >&2; \
	    exit 1; }; \
	  $(PYTHON) -m venv --clear .venv; }
	$(BIN)/python -m pip install --disable-pip-version-check --constraint requirements.lock --editable '.[dev]'
	@touch $@

# Run this after changing the dependencies in pyproject.toml. It needs uv, and resolves for every platform
# and Python at once. Pins stay as they are where they can: `make lock ARGS=--upgrade` renews them all.
lock:
	echo '$(TORCH)' | uv pip compile pyproject.toml - --extra dev --universal --python-version 3.11 \
	  --quiet --no-annotate --custom-compile-command 'make lock' --output-file requirements.lock $(ARGS)
