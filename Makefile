PYTHON ?= python3
BIN := .venv/bin
DATA ?= data
# On a single core, a worker would only repeat the imports.
WORKERS ?= $(if $(filter 1,$(shell env -u OMP_NUM_THREADS nproc 2>/dev/null)),0,auto)

# pip compiles nothing below, so Python has to keep the bytecode of the few modules that are used.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint docs gpu

demo: .venv/.installed
	$(BIN)/flashover demo

# A process for each core gets more done than a thread for each, on networks this small.
test: .venv/.installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses=$(WORKERS) --maxprocesses=4 --dist=worksteal

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.installed
	NO_MKDOCS_2_WARNING=1 DISABLE_MKDOCS_2_WARNING=true $(BIN)/mkdocs build --strict

# For a machine with a card: the most important first, each with its share of ten minutes, and none stopping the rest.
# The benchmarks need the peers (docs/results/index.md), CIFAR-10 in DATA or a network, and the victim trained here.
gpu: .venv/.installed
	@failed=0; within() { limit=$$1; shift; timeout $$limit "$$@" || { echo "FAILED or cut short: $$*"; failed=1; }; }; \
	run=$$(mktemp -d); victim="--data $(DATA) cifar10_victim=$$run/lightning_logs/version_0/checkpoints/last.ckpt"; \
	within 90 $(BIN)/flashover doctor; \
	within 170 env FLASHOVER_SLOW=1 $(BIN)/pytest -q -m gpu; \
	within 90 $(BIN)/flashover fit --config cifar10/victim --data.root $(DATA) --trainer.default_root_dir $$run --trainer.devices 1; \
	within 70 $(BIN)/python -m benchmarks.audit --norms linf --eps 0.004 $$victim:256; \
	within 80 $(BIN)/python -m benchmarks.minimum_norm $$victim:128; \
	within 80 $(BIN)/python -m benchmarks.carlini_wagner $$victim:128; \
	exit $$failed

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	touch $@
