PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow test-vllm test-latest lint generated bench zoo gpu-check

demo: .venv/base
	$(BIN)/isograd demo

# Three workers for two cores, since many tests wait for a server, a rank or a time limit.
PYTEST := $(BIN)/python -m compileall -q src && $(BIN)/pytest -q -n 3 --dist loadfile

test: .venv/dev
	$(PYTEST) -m "not slow" $(OPTIONS)

test-slow: .venv/dev
	$(PYTEST) -m slow $(OPTIONS)

# The contract tests against vLLM's real engine, on a CPU. Run it after any change to the client. It installs 3 GB.
test-vllm: .venv/dev .venv-vllm/ready
	$(BIN)/pytest -q tests/test_sampling/test_vllm_contract.py --vllm $(CURDIR)/checks/vllm/vllm-on-cpu $(OPTIONS)

# The tests that lean on private parts of torch and its kin, on their newest releases, even past the bounds in
# pyproject.toml. Raise a bound only once this has passed. On Linux it downloads PyTorch's CUDA build of several GB.
NEWEST := torch transformers peft torchao bitsandbytes
PRIVATE_PARTS := tests/test_parallel tests/test_cpu tests/test_core tests/test_release.py \
	$(addprefix tests/test_engine/,test_retry.py test_cuts.py) $(addprefix tests/test_models/,test_compile.py test_flex.py \
	test_probe.py test_quantised.py) $(addprefix tests/test_train/,test_resume.py test_rank_failures.py test_safety.py) \
	tests/test_job/test_small_gpus.py tests/test_audit/test_live.py
test-latest: .venv-latest/base
	.venv-latest/bin/pip install -q --upgrade $(NEWEST)
	.venv-latest/bin/pytest -q -n 2 --dist loadfile $(PRIVATE_PARTS) $(OPTIONS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo --no-cache

# After a change to an option, or to the signature or docstring of a public name.
generated: .venv/dev
	$(BIN)/python -m tools.generate

# For example: make bench OPTIONS="--device cuda --gsm8k train.jsonl"
bench: .venv/dev
	$(BIN)/python benchmarks/table.py $(OPTIONS)

# For example: make zoo OPTIONS="qwen3_5 --verbose". See CONTRIBUTING.md.
zoo: .venv/dev
	$(BIN)/python -m checks.zoo $(OPTIONS)

# Installs nothing: PYTHON is your own interpreter, with your own torch. See docs/install.md.
gpu-check:
	$(PYTHON) -m checks.gpu $(OPTIONS)

.venv/base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e '.[pinned]'
	touch $@

.venv-vllm/ready: checks/vllm/install
	PYTHON=$(PYTHON) checks/vllm/install .venv-vllm
	touch $@

.venv-latest/base: pyproject.toml
	$(PYTHON) -m venv .venv-latest
	.venv-latest/bin/pip install -q -e '.[int8,quantize,server]' hypothesis pytest pytest-xdist
	touch $@

# xorl-client's wheel holds a top-level `tests` package, so it gets a folder of its own.
# So does verifiers, which pins an older mcp than openai-agents takes, and would bring 500 MB.
.venv/dev: .venv/base tests/verifiers-requirements.txt
	$(BIN)/pip install -q -e '.[dev]'
	$(BIN)/pip install -q --no-deps --upgrade --target .venv/xorl xorl-client==0.1.0
	$(BIN)/pip install -q --no-deps --upgrade --target .venv/verifiers -r tests/verifiers-requirements.txt
	touch $@
