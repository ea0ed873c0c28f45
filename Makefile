PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
native_files = $(shell find $1 -name '*.cc' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
NATIVE_SOURCES := $(call native_files,custom_ops)
BUILD_INPUTS := setup.py pyproject.toml custom_ops/build.py $(NATIVE_SOURCES)
CXX_FILES := $(NATIVE_SOURCES) $(call native_files,tests tools)
# An oracle of the tests. Its own requirements conflict with Transformers'.
PADDLENLP := paddlenlp==2.8.1
# The tests also build the ops for the oldest Paddle that setup.py accepts.
OLDEST_PADDLE := paddlepaddle==3.2.2

# Few of the dependencies' modules are ever imported, so each is compiled on first use rather than by pip. Without that
# cache, every process would take three times as long to import Paddle.
export PIP_COMPILE := 0
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-quick lint format bench

run: $(VENV)/.installed
	$(BIN)/paddle-infer info
	$(BIN)/paddle-infer export --model HuggingFaceTB/SmolLM2-135M-Instruct --output build/smollm2
	$(BIN)/paddle-infer generate --model build/smollm2 --chat --max-new-tokens 64 --input examples/prompts.txt

test: lint $(VENV)/oldest-paddle
	$(BIN)/pytest --numprocesses auto

test-quick: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses auto -m "not slow"

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: $(VENV)/.installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_FILES)

bench: $(VENV)/.installed-bench
	$(BIN)/python -m tools.benchmark

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/oldest-paddle: | $(BIN)/pip
	$(BIN)/pip install --quiet --no-deps --target $@ $(OLDEST_PADDLE)

$(VENV)/.installed: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-%: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	$(if $(filter dev,$*),$(BIN)/pip install --quiet --no-deps $(PADDLENLP))
	touch $@ $(VENV)/.installed
