# Every target does its own set-up, and needs only Python 3.11 or newer.

PYTHON ?= $(shell for p in python3 python3.14 python3.13 python3.12 python3.11 python; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$p && break; done)
WORKERS ?= 4
CONDITION ?= all
LIVE ?= $(HOME)/.cache/perdure-live
LIVE_MODEL := HuggingFaceTB/SmolLM2-1.7B-Instruct
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: help demo test conditions soak live chaos histories reference bench lint format wheel-check constraints

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /make \1: /p' Makefile

demo: .venv/.installed ## Watch a refund survive the death of its worker
	@$(BIN)/perdure demo

test: .venv/.installed-dev ## Run the tests, and a sample under production conditions; ARGS goes to pytest
	$(BIN)/python -c 'from perdure.worker.embedded.command import temporal_binary; temporal_binary()'
	@# Hundreds of test processes would each compile the source where Python writes no bytecode.
	$(BIN)/python -m compileall -q -j 0 $(addsuffix /,$(shell find src/perdure -type l)) chaos tests/support
	$(BIN)/pytest -n $(WORKERS) --dist loadfile --no-loadscope-reorder $(ARGS)
	$(if $(ARGS),,$(BIN)/pytest -n $(WORKERS) --dist loadgroup --condition all --sample 2 --stall-seconds 7)

conditions: .venv/.installed-dev ## Run the behaviour tests under every production condition, or CONDITION=far
	$(BIN)/pytest -n $(WORKERS) --condition $(CONDITION) $(ARGS)

soak: .venv/.installed-dev ## Run the tests that are too long for CI
	$(BIN)/pytest -m soak --timeout 3600 $(ARGS)

live: .venv/.installed-dev $(LIVE)/llama/bin/llama-server $(LIVE)/model.gguf ## Test with a real model on llama.cpp, a 3.4 GB download
	PATH="$$PATH:$(LIVE)/llama/bin" LLAMA_TEST_MODEL=$(LIVE)/model.gguf $(BIN)/pytest tests/outputs/test_live.py --timeout 900 $(ARGS)

chaos: .venv/.installed-dev ## Break workers, server, network, store and provider at random, and check every run
	$(BIN)/python chaos run $(ARGS)

histories: .venv/.installed-dev ## Record histories for the replay corpus
	$(BIN)/python tests/histories/record.py $(ARGS)

reference: .venv/.installed-dev ## Write docs/reference.md from the docstrings
	$(BIN)/python docs/write_reference.py

bench: .venv/.installed-dev ## Measure Perdure beside its rivals, for about half an hour
	$(BIN)/python benchmarks/rivals $(ARGS)

lint: .venv/.installed-dev ## Check style, types and layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.installed-dev ## Fix style
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

wheel-check: .venv/.installed-dev ## Build the wheel and run the demo from it, outside the checkout
	.ci/check-wheel

constraints: .venv/.installed-dev ## Pin new dependencies; ARGS=--upgrade moves the existing pins
	$(BIN)/uv pip compile pyproject.toml --extra dev --universal --python-version 3.11 \
		--no-header --no-annotate --quiet --output-file constraints.txt $(ARGS)

$(BIN)/pip:
	@test -n "$(PYTHON)" || { echo "Perdure needs Python 3.11 or newer. Install it, or run: make PYTHON=/path/to/python" >&2; exit 1; }
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing Perdure into .venv..."
	@$(INSTALL) --editable .
	@touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing Perdure and its development tools into .venv..."
	@$(INSTALL) --editable '.[dev]'
	@touch $@ .venv/.installed

$(LIVE)/llama/bin/llama-server:
	@command -v micromamba >/dev/null || { echo "make live installs llama.cpp with micromamba. Install that first." >&2; exit 1; }
	micromamba create --yes --quiet --prefix $(LIVE)/llama --channel conda-forge 'llama.cpp=*=cpu*'

$(LIVE)/model.gguf:
	$(PYTHON) -m venv $(LIVE)/convert
	$(LIVE)/convert/bin/pip install --quiet --disable-pip-version-check gguf numpy 'huggingface_hub<2'
	HF_HUB_DISABLE_TELEMETRY=1 $(LIVE)/convert/bin/python tests/support/to_gguf.py $(LIVE_MODEL) $@.part
	mv $@.part $@
