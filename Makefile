VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo demo-images test lint install download-python

demo: install
	$(BIN)/topwork compare examples/tickets.csv --label team --out runs/demo --overwrite
	$(BIN)/topwork predict runs/demo examples/new_tickets.csv --out runs/demo/labelled.csv --overwrite
	@cat runs/demo/labelled.csv

demo-images: install
	$(BIN)/python examples/digits.py

# Many tests start Python, which is quicker if it may keep its bytecode.
test: install
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest \
		--numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml $(VENV)/pyvenv.cfg
	$(BIN)/pip install --editable ".[dev,onnx,serve]"
	touch $@

$(VENV)/pyvenv.cfg: .python-version
	$(PYTHON) -m venv --clear $(VENV) || $(MAKE) download-python

# uv finds or downloads the pinned Python. Outside this folder, pyenv does not ask for it first.
download-python:
	cd / && python3 -m venv "$(CURDIR)/build/uv"
	build/uv/bin/pip install uv
	build/uv/bin/uv venv --clear --seed --python $(VERSION) $(VENV)
