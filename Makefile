PYTHON ?= python3
VENV ?= .venv
# Empty for the newest versions that resolve: make test PINS=
PINS ?= -c constraints.txt
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check $(PINS)

.PHONY: run test test-slow lint bench gpu figures notebooks reference

run: $(VENV)/.core
	$(BIN)/python -m experiments.sweep --flagfile=experiments/configs/quick.cfg

# The tests mostly wait for compilation. An XLA other than the pinned one may lack these flags.
QUICK_XLA := --xla_cpu_use_fusion_emitters=false --xla_backend_optimization_level=1 \
	--xla_cpu_parallel_codegen_split_count=1
# One thread to each worker: more only fight over the cores. Their many processes share bytecode.
PYTEST := XLA_FLAGS="$(if $(PINS),$(QUICK_XLA))" PJRT_NPROC=1 OPENBLAS_NUM_THREADS=1 \
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -q \
	-n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

test: $(VENV)/.dev
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.dev
	$(PYTEST) -m slow

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.dev
	$(BIN)/python -m experiments.bench

# JAX reaches a card only after: .venv/bin/pip install -c constraints.txt -e '.[cuda]'
gpu: $(VENV)/.core
	$(BIN)/python -m experiments.bench.gpu

figures: $(VENV)/.core
	$(BIN)/python -m experiments.figures

reference: $(VENV)/.core
	$(BIN)/python docs/make_reference.py

notebooks: $(VENV)/.dev
	PATH="$(abspath $(BIN)):$$PATH" jupyter execute --inplace notebooks/*.ipynb

$(VENV)/.core: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("dualjax needs Python 3.11 or later; try make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) -e .
	touch $@

# RecoGym declares TensorFlow and PyTorch, which the parts in use here do not need.
$(VENV)/.dev: $(VENV)/.core
	$(INSTALL) -e '.[dev,bench,dask,excel,recogym,text]'
	$(INSTALL) --no-deps recogym==0.1.3.0
	touch $@
