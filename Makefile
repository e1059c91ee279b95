# Every target sets up what it needs in .venv, without root.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet
# The exporters get their own environment, since transformers needs an older tokenizers than the tests.
EXPORT := $(VENV)/export

.PHONY: demo test test-all lint models driver

demo: $(VENV)/has-demo driver
	@model=$$($(BIN)/python -m models mobilenetv2_plain) && labels=$$($(BIN)/python -m models labels) && \
	$(BIN)/onnx-exec run "$$model" models/chelsea.png --labels "$$labels" --preprocess torch

test: $(VENV)/has-test driver
	$(BIN)/python -m pytest

test-all: models driver
	$(BIN)/python -m pytest -m "slow or not slow"

lint: $(VENV)/has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

models: $(VENV)/has-test $(if $(ONNX_EXEC_TORCH_PYTHON),,$(EXPORT)/ready)
	ONNX_EXEC_TORCH_PYTHON="$${ONNX_EXEC_TORCH_PYTHON:-$(EXPORT)/bin/python}" $(BIN)/python -m models all

# Where there is no OpenCL device, add Intel's CPU runtime. Where that does not exist, NumPy serves.
driver: $(VENV)/has-demo
	@devices=$$($(BIN)/onnx-exec devices --json) && \
	{ echo "$$devices" | grep -Eq '"kind": *"(gpu|cpu|accelerator)"' || $(MAKE) $(VENV)/has-cpu; }

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# has-NAME marks that the extra NAME is installed.
$(VENV)/has-%: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable ".[$*]"
	@touch $@

# timm goes in without torchvision, which these models never call.
$(EXPORT)/ready: models/requirements-export.txt
	$(PYTHON) -m venv $(EXPORT)
	$(EXPORT)/bin/python -m pip install --quiet --requirement $<
	$(EXPORT)/bin/python -m pip install --quiet --no-deps timm
	@touch $@

# Two pips must not write to one environment at once.
.NOTPARALLEL:
