PYTHON ?= python3
BIN := .venv/bin
SOURCE := analysis convs models optimizers runner utils

.PHONY: demo test test-lowest gpu-check lint as-wheel types imports revisions reference results

demo: .venv/.runs
	$(BIN)/python main.py --config exps/quickstart.json

test: lint types imports
	$(BIN)/python -m pytest -n 2 --dist worksteal

# The lowest version of each requirement, in an environment of its own.
test-lowest:
	$(PYTHON) -m venv .venv-lowest
	sed 's/>=/==/' requirements.txt > .venv-lowest/constraints.txt
	.venv-lowest/bin/python -m pip install --quiet -c .venv-lowest/constraints.txt -e ".[dev]"
	.venv-lowest/bin/python -m pytest -n 2 --dist worksteal

gpu-check: .venv/.develops
	$(BIN)/python benchmarks/gpu_check.py

lint: .venv/.develops
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy and import-linter do not follow `__path__`, so they read a copy laid out as the wheel is.
as-wheel:
	rm -rf .types && mkdir -p .types/flad
	cp flad.py .types/flad/__init__.py
	cp -R $(SOURCE) .types/flad/
	cp -R main.py benchmarks .types/

types: .venv/.develops as-wheel
	cd .types && ../$(BIN)/mypy --config-file ../pyproject.toml --cache-dir ../.mypy_cache \
		flad main.py benchmarks/*.py

imports: .venv/.develops as-wheel
	cd .types && ../$(BIN)/lint-imports --config ../pyproject.toml --no-cache

# After a change to the source: checks the golden numbers, then records the files' syntax.
revisions: .venv/.develops
	PYTHONPATH=. $(BIN)/python tests/revisions.py

reference: .venv/.runs
	$(BIN)/python main.py schema > exps/schema.json
	$(BIN)/python main.py schema --markdown > docs/config-reference.md
	$(BIN)/python docs/api_page.py
	$(BIN)/python -c 'from flad.runner.published.settings import *; TABLE.write_text(table_text())'

results: .venv/.runs
	$(BIN)/python benchmarks/results_page.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.runs: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e .
	touch $@

.venv/.develops: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e ".[dev]"
	touch $@ .venv/.runs
