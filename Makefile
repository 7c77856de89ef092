PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip --disable-pip-version-check

.PHONY: report explore docs test test-shapes test-slow lint test-tl39 test-lowest test-examples test-wheel benchmarks runs

report: .venv/installed
	$(BIN)/sortlens report --out reports/main

explore: .venv/installed-explore
	$(BIN)/sortlens explore

docs: .venv/installed-dev
	$(BIN)/mkdocs build --strict

test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 -m "not slow"

# The same tests, with every jaxtyping shape checked at every call.
test-shapes: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 -m "not slow" \
		--jaxtyping-packages=interp,training,shapes.check

test-slow: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 -m slow

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# TransformerLens 3.9 goes in a folder of its own, ahead of the environment's 4.x.
test-tl39: .venv/installed-dev
	$(PIP) install -q --upgrade --no-deps --target .tl39 transformer-lens==3.9.0 better-abc==0.0.3
	PYTHONPATH=.tl39 $(BIN)/python -c "from transformer_lens import HookedTransformer"
	PYTHONPATH=.tl39 OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 \
		tests/interp/model tests/interp/interventions \
		tests/interp/analyses/causal/test_attribution.py tests/interp/analyses/activations/test_text.py

test-lowest:
	PYTHON=$(PYTHON) bash .ci/lowest

# These need the network, for Hugging Face.
test-examples: .venv/installed
	$(PIP) install -q -c constraints.txt -e ".[sae]"
	$(BIN)/python examples/instruction_variance.py --model distilbert/distilgpt2 \
		--figure .venv/instruction_variance.png
	$(BIN)/python examples/sparse_autoencoder.py

test-wheel:
	PYTHON=$(PYTHON) bash .ci/wheel

benchmarks: .venv/installed
	$(BIN)/python -m benchmarks

# Trains whatever artifacts/runs lacks. From nothing, that takes many hours.
runs: .venv/installed
	PATH="$(CURDIR)/$(BIN):$$PATH" bash artifacts/train.sh

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP) install -c constraints.txt -e .
	touch $@

.venv/installed-dev .venv/installed-explore: .venv/installed-%: .venv/installed
	$(PIP) install -c constraints.txt -e ".[$*]"
	touch $@
