PYTHON ?= python3
BIN := .venv/bin
SOURCE := analysis convs models optimizers runner utils

.PHONY: demo test lint types reference

demo: .venv/.runs
	$(BIN)/python main.py --config exps/quickstart.json

test: lint types
	$(BIN)/python -m pytest -n 2 --dist worksteal

lint: .venv/.develops
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy does not follow `__path__`, so it reads a folder of links laid out as the wheel is.
types: .venv/.develops
	rm -rf .types && mkdir -p .types/flad
	ln -s ../../flad.py .types/flad/__init__.py
	for part in $(SOURCE); do ln -s ../../$$part .types/flad/$$part; done
	ln -s ../main.py ../benchmarks .types/
	cd .types && ../$(BIN)/mypy --config-file ../pyproject.toml --cache-dir ../.mypy_cache \
		flad main.py benchmarks/*.py

reference: .venv/.runs
	$(BIN)/python main.py schema > exps/schema.json
	$(BIN)/python main.py schema --markdown > docs/config-reference.md

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.runs: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e .
	touch $@

.venv/.develops: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e ".[dev]"
	touch $@ .venv/.runs
