PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE_SOURCES := $(shell find custom_ops -name '*.cc' -o -name '*.h')
BUILD_INPUTS := setup.py pyproject.toml custom_ops/build.py $(NATIVE_SOURCES)
CXX_FILES := $(NATIVE_SOURCES) $(shell find tests tools -name '*.cc' -o -name '*.h')
# An oracle of the tests. Its own requirements conflict with Transformers'.
PADDLENLP := paddlenlp==2.8.1

.PHONY: run test lint format bench

run: $(VENV)/.installed
	$(BIN)/paddle-infer info
	$(BIN)/paddle-infer export --model HuggingFaceTB/SmolLM2-135M-Instruct --output build/smollm2
	$(BIN)/paddle-infer generate --model build/smollm2 --chat --max-new-tokens 64 --input examples/prompts.txt

test: lint
	$(BIN)/pytest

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

$(VENV)/.installed: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-%: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable '.[$*]'
	$(if $(filter dev,$*),$(BIN)/pip install --quiet --no-compile --no-deps $(PADDLENLP))
	touch $@ $(VENV)/.installed
