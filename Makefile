PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# These pin OpenBLAS to a slow kernel on some machines, which would flatter us against NumPy.
BENCH = env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE

.PHONY: demo test test-slow lint docs bench bench-limits sweep accuracy gpu-check gpu-present gpu-tests gpu-speed gpu-large
.NOTPARALLEL:

$(VENV)/installed: pyproject.toml
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[test,lint,docs]"
	touch $@

demo: $(VENV)/installed
	for name in line curve fertility learning pooling; do $(BIN)/python docs/examples/$$name.py build/demo || exit; done

test: $(VENV)/installed
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not slow"

test-slow: $(VENV)/installed
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m slow

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/installed
	$(BIN)/mkdocs build --config-file .ci/mkdocs.yml

bench: $(VENV)/installed
	$(BENCH) $(BIN)/python -m benchmarks.fit speed
	for name in predict learn scale embed; do $(BENCH) $(BIN)/python -m benchmarks.$$name || exit; done

bench-limits: $(VENV)/installed
	$(BENCH) $(BIN)/python -m benchmarks.fit limits

sweep: $(VENV)/installed
	$(BENCH) $(BIN)/python -m benchmarks.sweep build/sweep

accuracy: $(VENV)/installed
	$(BIN)/python -m tests.awkward

# The GPU targets install nothing: they use $(PYTHON) as it is. Each part can be run alone.
gpu-check: gpu-tests gpu-speed gpu-large

gpu-present:
	$(PYTHON) -c "import jax; print(jax.devices('gpu')[0].device_kind)"

gpu-tests gpu-speed gpu-large: export XLA_PYTHON_CLIENT_PREALLOCATE = false

gpu-tests: gpu-present
	$(PYTHON) -m pytest -q -n auto --maxprocesses 14 --dist worksteal -m "not slow"

gpu-speed: gpu-present
	$(BENCH) $(PYTHON) -m benchmarks.fit speed --rounds 5

gpu-large: gpu-present
	$(BENCH) $(PYTHON) -m benchmarks.fit large --torch --rounds 3
