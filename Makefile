PYTHON ?= python3
BIN := .venv/bin
# Besides the installed CPU build on Model Runner V1, the tests run these versions on V2.
V2_VERSIONS ?= 0.36.0 0.32.0
# The newest runs all the tests for V2, and the others these.
OLDER_V2_TESTS ?= tests/contract tests/vllm/test_overlap.py \
	'tests/vllm/test_families.py::test_a_family_on_vllm[granitemoehybrid]'
# The installed transformers is the newest that the CPU build takes. These tests, and the newest
# vLLM, also get the newest of all.
NEWEST_VLLM := 0.36.0
NEWEST_TESTS := tests/hf tests/contract tests/weights/test_backends.py tests/test_placeholders.py \
	tests/test_tokenization.py tests/mlx/test_saved_models.py tests/llama_cpp/test_tokenizer.py \
	tests/images/test_encoder.py

export VLLM_NO_USAGE_STATS := 1
export VLLM_HOST_IP := 127.0.0.1
# Or each of the tests' many processes would compile our source again.
unexport PYTHONDONTWRITEBYTECODE

install = $(1)/bin/python -m uv pip install --quiet --compile-bytecode --python $(1)/bin/python
CPU_BUILD := -r requirements/cpu.txt --override requirements/cpu-overrides.txt
LLAMA_CPP_BUILD := -DLLAVA_BUILD=OFF -DCMAKE_PROJECT_llama.cpp_INCLUDE=$(CURDIR)/requirements/llama-cpp.cmake
NO_VLLM := echo "vLLM does not install here, so the example will use transformers."
EXAMPLE_VENV := $(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),.venv-gpu,.venv)
# Two processes run tests at once, so each gets one thread. `PACKAGES` shadow the installed ones.
PACKAGES :=
PYTEST = PYTHONPATH="$(CURDIR)/tests/startup$(PACKAGES)" OMP_NUM_THREADS=1 $(BIN)/pytest -q $(PYTEST_ARGS)
NEWEST_PACKAGES := :$(CURDIR)/.build/newest
TWO_WORKERS := -n 2 --dist loadgroup

.PHONY: example test test-quick test-all test-slow test-newest test-v2 test-lowest other-versions lint docs dev
.SECONDARY:

example: $(EXAMPLE_VENV)/.engine
	$(EXAMPLE_VENV)/bin/python examples/next_tokens.py

test: dev
	$(PYTEST) $(TWO_WORKERS) -m "not slow"

test-quick: dev
	$(PYTEST) $(TWO_WORKERS) -m "quick and not slow"

test-all: test test-slow other-versions
	$(MAKE) -j 2 $(V2_VERSIONS:%=test-v2-%) test-newest

test-slow: dev
	$(PYTEST) $(TWO_WORKERS) -m "slow and not runner_v2"

test-newest: PACKAGES = $(NEWEST_PACKAGES)
test-newest: .build/newest/.ready
	$(PYTEST) $(TWO_WORKERS) $(NEWEST_TESTS) \
		-m "not quick and not slow" -k "not (vllm or remote or (contract and (mlx or llama_cpp)))"

test-v2: other-versions
	$(MAKE) -j 2 $(V2_VERSIONS:%=test-v2-%)

test-v2-%: PACKAGES = :$(CURDIR)/.build/vllm-$*$(if $(filter $(NEWEST_VLLM),$*),$(NEWEST_PACKAGES))
test-v2-%: .build/vllm-%/.ready .build/newest/.ready
	TRITON_INTERPRET=1 EXPECTED_VLLM=$*/v2 $(PYTEST) -m "equivalence or runner_v2" -k vllm \
		$(if $(filter $(NEWEST_VLLM),$*),,$(OLDER_V2_TESTS))

# CI does not run this. It installs the lower bounds of the dependencies, without the extras.
test-lowest: .build/lowest/.uv
	$(call install,.build/lowest) --resolution lowest-direct -r pyproject.toml
	.build/lowest/bin/python -m uv pip freeze --exclude-editable --python .build/lowest/bin/python > .build/lowest.txt
	$(call install,.build/lowest) -c .build/lowest.txt -e . pytest pytest-asyncio pytest-timeout pytest-xdist \
		hypothesis peft genlm-control graphviz lark 'pydantic[email]' mistral-common sentencepiece xgrammar
	$(call install,.build/lowest) --no-deps llamppl  # it asks for a newer NumPy
	.build/lowest/bin/pytest -q tests/calls tests/contract tests/grammars tests/hf tests/test_custom.py \
		tests/test_tokenization.py tests/test_trie.py --ignore tests/hf/test_compressed.py \
		--ignore tests/hf/test_gguf.py --ignore tests/hf/test_images.py $(PYTEST_ARGS) \
		-k "not (vllm or mlx or llama_cpp or own_tokenizer_brings)"

other-versions: $(V2_VERSIONS:%=.build/vllm-%/.ready) .build/newest/.ready

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

docs: dev
	$(BIN)/mkdocs build --strict --quiet

dev: .venv/.dev

%/.uv:
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install --quiet uv==0.13.15
	touch $@

.venv/.engine: .venv/.uv pyproject.toml $(wildcard requirements/cpu*.txt)
	$(call install,.venv) -e . $(CPU_BUILD) || { $(NO_VLLM); $(call install,.venv) -e .; }
	touch $@

.venv-gpu/.engine: .venv-gpu/.uv pyproject.toml
	$(call install,.venv-gpu) -e '.[vllm]' || { $(NO_VLLM); $(call install,.venv-gpu) -e .; }
	touch $@

.venv/.dev: .venv/.uv pyproject.toml $(wildcard requirements/*.txt)
	CMAKE_ARGS="$(LLAMA_CPP_BUILD)" $(call install,.venv) -e . $(CPU_BUILD) -r requirements/dev.txt
	touch $@

.build/vllm-%/.ready: scripts/runner_v2.py | dev
	$(BIN)/python scripts/runner_v2.py $(@D) $*
	touch $@

.build/newest/.ready: requirements/newest.txt | dev
	rm -rf $(@D)
	$(call install,.venv) --no-deps --target $(@D) -r $<
	touch $@
