PYTHON ?= python3
BIN := .venv/bin
DATA ?= ../shared/data

.PHONY: benchmark demo install lint test test-quick

demo: install
	$(BIN)/ensemblage train quickstart

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadgroup

test-quick: install
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m "not slow"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

.venv/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[test]'
	touch $@

.venv/installed-for-benchmarks: .venv/installed
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[benchmarks]'
	touch $@

benchmark: .venv/installed-for-benchmarks
	$(BIN)/python benchmarks/against_torchensemble.py --data $(DATA)
	$(BIN)/python benchmarks/fusing_speed.py --data $(DATA)
	$(BIN)/python benchmarks/exchange_speed.py --data $(DATA)
	$(BIN)/python benchmarks/growth.py
	$(BIN)/python benchmarks/sweep_speed.py $(DATA)/tabular/winequality-white.csv
	$(BIN)/python benchmarks/analysis_speed.py --real $(DATA)/predictions/cifar10_8nets.npz
