PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

export ORT_DISABLE_TELEMETRY := 1

.PHONY: run test lint format setup gpu pins

run: $(READY)  ## Serve the demo model. Flags go in ARGS, as in ARGS="--port 9000".
	$(BIN)/duolane serve --demo $(ARGS)

test: lint  ## Everything that CI runs.
	$(BIN)/pytest $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=.typing $(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Duolane needs Python 3.11 or later: make PYTHON=python3.11")'
	@echo "Installing into .venv. This takes a minute or two, once."
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	@touch $@

# The two wheels hold the same files, so the GPU one must replace the other, not join it.
gpu: $(READY)  ## Swap ONNX Runtime for its CUDA build.
	$(BIN)/pip install 'onnxruntime-gpu[cuda,cudnn]'
	$(BIN)/pip uninstall --yes onnxruntime
	$(BIN)/pip install --force-reinstall --no-deps onnxruntime-gpu
	$(BIN)/duolane devices

pins: $(READY)  ## Rewrite constraints.txt from .venv.
	$(BIN)/pip freeze --exclude-editable > constraints.txt
