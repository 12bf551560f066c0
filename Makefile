PYTHON ?= python3
BIN := .venv/bin
# Each target gets a server from PATH, or else fetches one into .servers/.
WITH_SERVER = server=$$(scripts/get-server) && KEYSWEEP_TEST_SERVER=$$server
MATRIX := redis-server=6.2 redis-server=7.2 redis-server=8.8 valkey-server=9.1
PYTEST := $(BIN)/pytest -q -n 4 --dist worksteal

.PHONY: demo lab test lint test-matrix chaos bench format clean

demo: .venv/installed
	@server=$$(scripts/get-server) && $(BIN)/keysweep demo --server "$$server"

lab: .venv/installed
	@server=$$(scripts/get-server) && $(BIN)/keysweep lab --server "$$server"

test: lint
	$(WITH_SERVER) $(PYTEST)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-matrix: .venv/installed
	@for build in $(MATRIX); do \
		echo "== $$build"; \
		server=$$(scripts/get-server $$build) && \
		KEYSWEEP_TEST_SERVER=$$server $(PYTEST) -m 'server and not chaos' || exit; \
	done

chaos: .venv/installed
	$(WITH_SERVER) $(BIN)/pytest -v -m chaos

bench: .venv/installed
	server=$$(scripts/get-server) && $(BIN)/python -m bench --server "$$server" $(BENCH)

format: .venv/installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

clean:
	rm -rf .venv .servers build dist

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"keysweep needs Python 3.11 or newer: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
