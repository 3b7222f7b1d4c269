# `make demo` and `make test` do their own set-up, in .venv.

PYTHON ?= python3
BIN := .venv/bin

# The release that the tests run against. On Linux, PyPI's build of it uses an NVIDIA GPU if there is one.
TORCH := torch==2.13.0
EXTRAS := torch,paddle
ifneq ($(shell command -v nvidia-smi),)
EXTRAS := $(EXTRAS),cuda
endif

.PHONY: demo test

demo: .venv/demo.installed
	$(BIN)/python docs/examples/demo.py $(ARGS)

# Every worker loads both frameworks, so more than a few cost more memory than they save time.
# Bytecode is kept even where the environment says otherwise, as many tests start Python again.
test: .venv/tests.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run -Werror $(shell find shared_kernels -name '*.cu' -o -name '*.cuh')
	$(BIN)/mypy
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q --numprocesses=auto --maxprocesses=4 --dist=worksteal $(ARGS)

# The stem names an extra in setup.cfg.
.venv/%.installed: setup.cfg Makefile | $(BIN)/pip
	$(BIN)/pip install $(TORCH) --editable ".[$(EXTRAS),$*]"
	touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("needs Python 3.11 or later: set PYTHON")'
	$(PYTHON) -m venv .venv
