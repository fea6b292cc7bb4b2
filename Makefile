PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --constraint constraints.txt
# The tests of a file share their runs and clusters, and the longest files are not to come last.
# A thread that spins while it waits would take a core from the other file.
PYTEST := OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
EXTRAS := dev$(shell nvidia-smi -L >/dev/null 2>&1 && echo ,vllm)

.PHONY: demo test test-all test-gpu lint install

demo: install
	$(BIN)/parley train sentiment
	$(BIN)/parley report runs/sentiment

test: install
	$(PYTEST) -m "not slow"

test-all: install
	$(PYTEST)

test-gpu: install
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'"
	$(BIN)/pytest -m gpu

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

install: $(VENV)/.installed

# The tests play one of gem-llm's games, which needs none of the old versions that it pins.
$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) --editable '.[$(EXTRAS)]'
	$(PIP) --no-deps gem-llm
	touch $@
