PYTHON ?= python3
BIN := .venv/bin
PINS := requirements-dev.txt
TOOLS := requirements-dev.in
OLDEST_LIGHTNING := $(shell sed -n 's/.*"lightning>=\([0-9.]*\),.*/\1/p' pyproject.toml)

# An environment that exists keeps its Python.
python = $(firstword $(wildcard $(@D)/bin/python) $(PYTHON))
# The pins are for one Python. Any other gets the newest releases that pyproject.toml admits.
pinned = $(filter 3.11.%,$(shell $(python) -V))

.PHONY: demo test test-quick test-random lint test-oldest bench chat-matrix notebooks docs

demo: .venv/installed
	$(BIN)/python -m lightning_sampling.train $(ARGS)

# The tests fork many workers, and huge pages make that cheaper. Only glibc reads this.
test test-quick test-random: export GLIBC_TUNABLES = glibc.malloc.hugetlb=1

test: .venv/installed-dev
	$(BIN)/python -m pytest -n 2 $(ARGS)

test-quick: .venv/installed-dev
	$(BIN)/python -m pytest -n 2 -m "not slow and not network" $(ARGS)

# The tests of random mixtures, with ten to twenty times as many seeds.
test-random: .venv/installed-dev
	BATCH_SEEDS=100 COLUMN_SEEDS=180 EDIT_SEEDS=400 LOOKUP_SEEDS=200 MIXTURE_SEEDS=200 \
		LAYOUT_SEEDS=100 REPACKING_SEEDS=100 SAMPLING_SEEDS=150 STEERING_SEEDS=60 \
		$(BIN)/python -m pytest -n 2 -k random $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed-dev
	$(BIN)/mkdocs build --strict $(ARGS)

# Exact resume leans on Lightning's private layout.
test-oldest: .venv/installed-dev
	$(BIN)/pip install -q --no-deps --upgrade --target .venv-oldest \
		lightning==$(OLDEST_LIGHTNING) pytorch-lightning==$(OLDEST_LIGHTNING)
	PYTHONPATH=$(CURDIR)/.venv-oldest $(BIN)/python -m pytest -n 2 \
		tests/integrations tests/streams

bench: .venv-bench/installed
	.venv-bench/bin/python -m benchmarks.speed $(ARGS)
	.venv-bench/bin/python -m benchmarks.resume_matrix
	.venv-bench/bin/python -m benchmarks.steering
	.venv-bench/bin/python -m benchmarks.partitions
	.venv-bench/bin/python -m benchmarks.hold_outs
	.venv-bench/bin/python -m benchmarks.bucketing
	.venv-bench/bin/python -m benchmarks.sampling
	.venv-bench/bin/python -m benchmarks.on_demand
	.venv-bench/bin/python -m benchmarks.raw_text
	.venv-bench/bin/python -m benchmarks.grpo_batches

chat-matrix: .venv-bench/installed
	.venv-bench/bin/python -m benchmarks.chat_matrix $(ARGS)

notebooks: .venv/installed-dev
	TQDM_DISABLE=1 PATH=$(CURDIR)/$(BIN):$$PATH jupyter execute --inplace notebooks/*.ipynb

.venv/installed: pyproject.toml $(PINS)
	$(python) -m venv .venv
	$(BIN)/pip install -q $(if $(pinned),-c $(PINS)) -e .
	touch $@

.venv/installed-dev: .venv/installed $(TOOLS)
	$(BIN)/pip install -q $(if $(pinned),-r $(PINS),-r $(TOOLS) -e ".[transformers,plot,dask]")
	touch $@

# The pins are left out, since torchvision needs its own build of torch. Mosaic Streaming would bring
# older NumPy and transformers, and every cloud's client.
.venv-bench/installed: pyproject.toml
	$(python) -m venv .venv-bench
	.venv-bench/bin/pip install -q -e ".[bench]"
	.venv-bench/bin/pip install -q --no-deps mosaicml-streaming
	touch $@
