# `make demo` and `make test` do their own set-up, in .venv.

PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv/oldest
SERVING := .venv/serving/bin/pytest -q --confcutdir tests/serving

# The release that the tests run against. On Linux, PyPI's build of it uses an NVIDIA GPU if there is one.
TORCH := torch==2.13.0
EXTRAS := torch,paddle
ifneq ($(shell command -v nvidia-smi),)
EXTRAS := $(EXTRAS),cuda
endif

# What rests most on the frameworks, NumPy, Numba, safetensors and NVRTC, and needs nothing else.
SHORT_SUITE := tests/kernels/test_cuda_compile.py tests/kernels/test_cpu_runtime.py tests/kernels/test_dlpack.py \
	tests/layers/test_state.py tests/layers/test_errors.py tests/layers/test_saved.py \
	tests/layers/moe/test_forward.py tests/layers/mot/test_layers.py tests/compilers/test_torch_compile.py \
	tests/checkpoints/test_formats.py tests/checkpoints/test_saving.py tests/test_parity.py \
	tests/layers/test_weight.py tests/layers/moe/test_gradients.py tests/parity/test_recording.py \
	tests/fusion/test_untried_paths.py

.PHONY: demo test test-oldest test-serving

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

# The oldest release of each package that setup.cfg allows. UV_TORCH_BACKEND=cpu saves 5 GB.
test-oldest: $(OLDEST)/installed
	PYTHONDONTWRITEBYTECODE= $(OLDEST)/bin/pytest -q $(SHORT_SUITE) $(ARGS)

$(OLDEST)/installed: setup.cfg
	$(PYTHON) -m venv --clear $(OLDEST)
	$(OLDEST)/bin/pip install uv pytest
	$(OLDEST)/bin/uv pip install --python $(OLDEST) --resolution lowest-direct --editable ".[torch,paddle,cuda12]"
	touch $@

# FASTDEPLOY names a copy of FastDeploy 2.6's source. It changes Paddle for good, so it gets a process of its
# own. PaddleFormers pins old packages, so both get an environment of their own.
test-serving: .venv/serving/installed
	@test -d "$(FASTDEPLOY)/fastdeploy" || { echo "set FASTDEPLOY to the folder that holds fastdeploy/"; exit 1; }
	FASTDEPLOY_SOURCE="$(FASTDEPLOY)" $(SERVING) tests/serving/fastdeploy $(ARGS)
	cd docs/examples && ../../.venv/serving/bin/python -c 'import demo; demo.download(demo.MODEL)'
	$(SERVING) tests/serving/formers $(ARGS)

# pip spends minutes backtracking over PaddleFormers' pins.
.venv/serving/installed: setup.cfg
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install uv
	$(@D)/bin/uv pip install --python $(@D) --editable ".[serving-tests]"
	touch $@

# The stem names an extra in setup.cfg.
.venv/%.installed: setup.cfg Makefile | $(BIN)/pip
	$(BIN)/pip install $(TORCH) --editable ".[$(EXTRAS),$*]"
	touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("needs Python 3.11 or later: set PYTHON")'
	$(PYTHON) -m venv .venv
