PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo demo-images test lint install

demo: install
	$(BIN)/topwork compare examples/tickets.csv --label team --out runs/demo --overwrite
	$(BIN)/topwork predict runs/demo examples/new_tickets.csv --out runs/demo/labelled.csv --overwrite
	@cat runs/demo/labelled.csv

demo-images: install
	$(BIN)/python examples/digits.py

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --editable ".[dev,onnx,serve]"
	touch $@
