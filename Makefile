PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# These pin OpenBLAS to a slow kernel on some machines, which would flatter us against NumPy.
BENCH = env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE
WORKERS ?= 2
PYTEST = $(BIN)/python -m pytest -q -n $(WORKERS) --dist worksteal
CPP = $(shell find jaxblr -name "*.h" -o -name "*.cc")
PIP_INSTALL = $(BIN)/python -m pip install --no-compile
# The build folder is kept, so that only the C++ that has changed is compiled again.
INSTALL = $(PIP_INSTALL) --quiet -C build-dir=build/native --editable

# Packages are installed without bytecode, so Python must keep what it compiles on first use.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-jax lint docs bench bench-limits sweep accuracy survey gpu-compile
.NOTPARALLEL:

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Each of these files records that the extra of its name is installed.
$(VENV)/has-%: pyproject.toml $(CPP) $(shell find jaxblr -name CMakeLists.txt) | $(BIN)/python
	$(INSTALL) ".[$*]"
	touch $@

demo: $(VENV)/has-demo
	$(BIN)/python -c "import jaxblr; print('The CPU backend is', jaxblr.backend())"
	for name in line curve fertility learning pooling; do $(BIN)/python docs/examples/$$name.py build/demo || exit; done

test: $(VENV)/has-test
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/has-test
	$(PYTEST) -m slow

test-jax: $(VENV)/has-test
	JAXBLR_BACKEND=jax $(PYTEST) -m accuracy

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CPP)

docs: $(VENV)/has-docs
	$(BIN)/mkdocs build --config-file .ci/mkdocs.yml

bench: $(VENV)/has-test
	$(BENCH) $(BIN)/python -m benchmarks.model.fit speed
	for name in backend.first_call model.eager model.widths model.predict model.outputs model.wide model.screen learning.learn learning.shared learning.correlated learning.integrate learning.tails model.training model.rolling tables.tables batch.scale embed; do $(BENCH) $(BIN)/python -m benchmarks.$$name || exit; done

bench-limits: $(VENV)/has-test
	$(BENCH) $(BIN)/python -m benchmarks.model.fit limits
	JAXBLR_BACKEND=jax $(BENCH) $(BIN)/python -m benchmarks.model.fit speed --rounds 3

sweep: $(VENV)/has-test
	$(BENCH) $(BIN)/python -m benchmarks.model.sweep build/sweep

accuracy: $(VENV)/has-test
	$(BIN)/python -m tests.awkward
	$(BIN)/python -m benchmarks.learning.coverage

survey: $(VENV)/has-test
	$(BIN)/python -m tests.survey 1000000
	JAXBLR_BACKEND=jax $(BIN)/python -m tests.survey 20000

# This compiles for a GPU without one. Its environment takes about 1 GB, and builds no kernels.
build/cuda/ready: pyproject.toml
	$(PYTHON) -m venv build/cuda
	build/cuda/bin/python -m pip install --quiet --no-compile -C wheel.cmake=false --editable ".[gpu-compile]"
	touch $@

gpu-compile: build/cuda/ready
	build/cuda/bin/python -m benchmarks.backend.gpu_compile

# The other GPU targets install and build nothing: they use $(PYTHON) as it is. Each part can be run
# alone. With DEVICE=cpu they rehearse without a card.
DEVICE ?= gpu
GPU_PARTS = gpu-core gpu-derivatives gpu-learning gpu-tables gpu-speed gpu-large gpu-jobs gpu-streamed
# The workers share the card, so XLA could not time its kernels to choose among them.
GPU_PYTEST = XLA_FLAGS="--xla_cpu_parallel_codegen_split_count=1 --xla_gpu_autotune_level=0" \
	$(PYTHON) -m pytest -q -n auto --maxprocesses 16 --dist worksteal -m "not slow"
DERIVATIVE_TESTS = $(wildcard $(patsubst %,tests/model/test_%*.py,deriv gradient zero *transforms))
LEARNING_TESTS = tests/learning tests/test_sklearn.py
TABLE_TESTS = tests/tables tests/storage
.PHONY: gpu-check gpu-present $(GPU_PARTS)

gpu-check: $(GPU_PARTS)

$(GPU_PARTS): gpu-present
$(GPU_PARTS): export XLA_PYTHON_CLIENT_PREALLOCATE = false
$(GPU_PARTS): export JAXBLR_BACKEND = jax

gpu-present:
	$(PYTHON) -c "import jax; print(jax.devices('$(DEVICE)')[0].device_kind)"

gpu-core:
	$(GPU_PYTEST) $(addprefix --ignore=,$(DERIVATIVE_TESTS) $(LEARNING_TESTS) $(TABLE_TESTS))

gpu-derivatives:
	$(GPU_PYTEST) $(DERIVATIVE_TESTS)

gpu-learning:
	$(GPU_PYTEST) $(LEARNING_TESTS)

gpu-tables:
	$(GPU_PYTEST) $(TABLE_TESTS)

gpu-speed:
	$(BENCH) $(PYTHON) -m benchmarks.model.fit speed --torch

gpu-large:
	$(BENCH) $(PYTHON) -m benchmarks.model.fit large --torch

gpu-jobs:
	$(BENCH) $(PYTHON) -m benchmarks.backend.jobs

gpu-streamed:
	$(BENCH) $(PYTHON) -m benchmarks.batch.streamed --rounds 1
