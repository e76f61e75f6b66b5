PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-all lint generated bench gpu-check

demo: .venv/base
	$(BIN)/isograd demo

# Three workers for two cores, since many tests wait for a server, a rank or a time limit.
test: .venv/dev
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -q -n 3 --dist loadfile $(OPTIONS)

# Also the longest tests, and every case of the largest grids.
test-all:
	$(MAKE) test OPTIONS=--all

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo --no-cache

# After a change to the options.
generated: .venv/dev
	$(BIN)/python -m isograd.config.reference > docs/flags.md
	$(BIN)/python -m isograd.api.write_keywords > src/isograd/api/keywords.py
	$(BIN)/ruff check -q --fix-only src/isograd/api/keywords.py
	$(BIN)/ruff format -q src/isograd/api/keywords.py

# For example: make bench OPTIONS="--device cuda --gsm8k train.jsonl"
bench: .venv/dev
	$(BIN)/python benchmarks/table.py $(OPTIONS)

# Installs nothing: PYTHON is your own interpreter, with your own torch. See docs/gpu-check.md.
gpu-check:
	$(PYTHON) -m gpu_check $(OPTIONS)

.venv/base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e '.[pinned]'
	touch $@

# xorl-client's wheel holds a top-level `tests` package, so it gets a folder of its own.
# So does verifiers, which pins an older mcp than openai-agents takes, and would bring 500 MB.
.venv/dev: .venv/base tests/verifiers-requirements.txt
	$(BIN)/pip install -q -e '.[dev]'
	$(BIN)/pip install -q --no-deps --upgrade --target .venv/xorl xorl-client==0.1.0
	$(BIN)/pip install -q --no-deps --upgrade --target .venv/verifiers -r tests/verifiers-requirements.txt
	touch $@
