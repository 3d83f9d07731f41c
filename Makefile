PYTHON ?= python3
BIN := .venv/bin
DATA ?= ../shared/data
LOWEST ?= .venv-lowest

.PHONY: benchmark demo gpu install lint test test-lowest test-quick

demo: install
	$(BIN)/ensemblage train quickstart

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadgroup

test-quick: install
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m "not slow"

test-lowest: $(LOWEST)/installed
	$(LOWEST)/bin/pytest --numprocesses 2 --dist loadgroup -m "not slow"
	$(LOWEST)/bin/pytest --numprocesses 2 --dist loadgroup -m slow tests/orchestrator/backbones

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

# Each lower bound as a pin. Asked for its "lowest-direct", uv raises some to suit newer indirect ones.
$(LOWEST)/installed: pyproject.toml
	test -x $(LOWEST)/bin/python || $(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/python -m pip install --quiet --disable-pip-version-check uv
	sed -nE '/^dependencies/,/^test =/ { /^benchmarks/d; s/^[^"]*"([^"]+)>=([0-9.]+).*/\1==\2/p; }' \
	    $< > $(LOWEST)/pins.txt
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST)/bin/python -r $(LOWEST)/pins.txt \
	    --editable . hypothesis polars pytest pytest-timeout pytest-xdist
	touch $@

.venv/installed-for-benchmarks: .venv/installed
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[benchmarks]'
	touch $@

# For a machine that has a torch of its own, and needs neither Ray nor MLflow.
gpu:
	$(PYTHON) -m pytest tests/gpu --require-gpu
	PYTHONPATH=. $(PYTHON) benchmarks/gpu_speed.py

benchmark: .venv/installed-for-benchmarks
	$(BIN)/python benchmarks/against_torchensemble.py --data $(DATA)
	$(BIN)/python benchmarks/fusing_speed.py --data $(DATA)
	$(BIN)/python benchmarks/exchange_speed.py --data $(DATA)
	$(BIN)/python benchmarks/scaling_speed.py
	$(BIN)/python benchmarks/growth.py
	$(BIN)/python benchmarks/predict_speed.py --data $(DATA)
	$(BIN)/python benchmarks/sweep_speed.py --data $(DATA)
	$(BIN)/python benchmarks/step_speed.py $(DATA)/tabular/winequality-white.csv
	$(BIN)/python benchmarks/analysis_speed.py --real $(DATA)/predictions/cifar10_8nets.npz
