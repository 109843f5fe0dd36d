PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable

# The demo needs only the product, which installs much sooner than the tools that test it.
PRODUCT := $(VENV)/.product
READY := $(VENV)/.installed

# Live tests wait about half of the time, so two workers fill a core. The tests of one file share a
# control plane, and tests/conftest.py puts the files in order.
WORKERS ?= 4
PYTEST := $(BIN)/pytest -q --dist loadfile --no-loadscope-reorder
PLANNERS := placement reconcile controllers

# BASE is the image to build on, or stand-in where no registry can be reached. EXTRAS may be aws.
IMAGE_OPTIONS = $(BASE:%=--base %) $(EXTRAS:%=--extras %)

# The tests start everynode hundreds of times. Without cached bytecode, each start compiles it again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-unit test-quick test-long test-extra test-browser test-dist test-node test-autoscalers soak bench image dist lint format install clean

demo: $(PRODUCT)
	$(BIN)/everynode demo

test: $(READY)
	$(PYTEST) -n $(WORKERS)

test-unit: $(READY)
	$(PYTEST) -n auto --maxprocesses $(WORKERS) tests/unit

test-quick: $(READY)
	$(BIN)/pytest -q $(addprefix tests/unit/,$(PLANNERS)) -m 'not long and not hypothesis' --ignore-glob '*properties*'

test-long: $(READY)
	$(BIN)/pytest -q -m long

test-extra: $(READY)
	$(BIN)/pytest -q -n $(WORKERS) --maxschedchunk 1 -m 'extra and not long'
	$(BIN)/pytest -q -m load tests/live

test-browser: $(READY)
	$(BIN)/pytest -q -m browser

test-dist: dist
	$(BIN)/pytest -q -m dist tests/dist

# A test's time includes building the image and booting the guest, perhaps under emulation.
test-node: $(READY)
	$(BIN)/pytest -v --timeout 3600 --durations 0 tests/node

test-autoscalers: $(READY)
	$(BIN)/python -m tests.autoscalers -q $(AUTOSCALERS)

soak: $(READY)
	$(BIN)/python -m tests.simulation.soak $(SOAK)

bench: $(READY)
	$(BIN)/python -m bench $(BENCH)

image: $(PRODUCT)
	$(BIN)/python -m release image $(IMAGE_OPTIONS)

dist: $(READY)
	$(BIN)/python -m release dist $(IMAGE_OPTIONS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

install: $(READY)

clean:
	rm -rf $(VENV) dist .*_cache .hypothesis

$(PRODUCT): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(None if sys.version_info >= (3, 11) else "everynode needs Python 3.11 or later: try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) '.[sandbox]'
	$(BIN)/python -m compileall -q src
	touch $@

$(READY): $(PRODUCT)
	$(INSTALL) '.[dev]'
	touch $@
