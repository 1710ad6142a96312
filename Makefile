PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test lint bench clean

install: $(INSTALLED)

$(INSTALLED): pyproject.toml setup.py constraints.txt $(wildcard bluefog_lite/*/*.[ch])
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e ".[mpich,dev]"
	touch $@

demo: install
	$(BIN)/bfrun -np 4 python examples/average_consensus.py

test: install
	$(BIN)/pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: install
	$(BIN)/python benchmarks/neighbor_average.py
	$(BIN)/python benchmarks/footprint.py

clean:
	rm -rf .venv build dist *.egg-info bluefog_lite/*/*.so
