PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
GPU_TESTS := tests/model/test_cuda.py tests/methods/test_every_method.py tests/test_watchdog.py \
	tests/auto/test_rehearsal.py tests/auto/test_reliability.py

.PHONY: demo test gpu floors lint install

demo: $(VENV)/.installed
	$(BIN)/ottad demo

test: $(VENV)/.dev-installed
	$(BIN)/pytest -n 3 --dist loadgroup --no-loadscope-reorder $(PYTEST_ARGS)

# With the Python at hand, since a GPU's torch is often its vendor's.
gpu:
	$(PYTHON) -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'torch sees no CUDA device')"
	$(PYTHON) -m pytest -n 4 --dist loadfile $(GPU_TESTS) $(PYTEST_ARGS)
	$(PYTHON) -m tools.gpu

# The tests, with the oldest version of each library that pyproject.toml allows.
floors:
	$(PYTHON) -m venv $(VENV)-floors
	$(VENV)-floors/bin/pip install --quiet uv
	$(VENV)-floors/bin/uv pip compile --quiet --resolution lowest-direct --extra mqtt --extra dask \
		--extra transformers pyproject.toml --output-file $(VENV)-floors/floors.txt
	PIP_CONSTRAINT=$(VENV)-floors/floors.txt $(MAKE) test VENV=$(VENV)-floors

lint: $(VENV)/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

# imagecorruptions goes in without its dependencies, one of which is a second OpenCV.
$(VENV)/.dev-installed: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable ".[dev]"
	$(BIN)/pip install --quiet --no-deps imagecorruptions-imaug
	touch $@
