PYTHON ?= python3
BIN := .venv/bin
# Each target gets a server from PATH, or else fetches one into .servers/.
SERVER = server=$$(scripts/get-server)
BROWSER = browser=$$(scripts/get-browser) && export KEYSWEEP_TEST_BROWSER="$$browser"
WITH_TOOLS = $(SERVER) && $(BROWSER) && KEYSWEEP_TEST_SERVER="$$server"
PYTEST := pytest -q -n 4 --dist worksteal
# Server, Python and dependencies, such that each supported kind comes once.
MATRIX := redis-server=6.2,3.11,oldest redis-server=7.2,3.13,redis==7.4.0 \
	redis-server=8.8,3.15,redis valkey-server=9.1,3.15,redis

.PHONY: demo lab test fetch lint test-matrix test-install chaos bench docs format clean

demo lab: .venv/installed
	@$(SERVER) && $(BIN)/keysweep $@ --server "$$server"

test:
	@$(MAKE) --no-print-directory -j 2 lint fetch
	$(WITH_TOOLS) $(BIN)/$(PYTEST)

# Only a head start, while the environment is being made: whatever fails here is tried again.
fetch:
	@scripts/get-server >/dev/null 2>&1; scripts/get-browser >/dev/null 2>&1; \
		scripts/get-pushgateway >/dev/null 2>&1; true

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# One test needs both of the newest servers, and its cases must not fetch one at the same time.
test-matrix: .venv/installed
	@scripts/get-server redis-server=8.8 >/dev/null && scripts/get-server valkey-server=9.1 >/dev/null
	@$(BROWSER) && for row in $(MATRIX); do \
		echo "== $$row"; set -- $$(echo "$$row" | tr , ' '); \
		server=$$(scripts/get-server "$$1") && bin=$$(scripts/get-env "$$2" "$$3") && \
		KEYSWEEP_TEST_SERVER="$$server" "$$bin"/$(PYTEST) \
			-m "not chaos and not install and not kvrocks" || exit; \
	done
	@echo "== kvrocks=2.14" && kvrocks=$$(scripts/get-server kvrocks=2.14) && \
		KEYSWEEP_TEST_KVROCKS="$$kvrocks" $(BIN)/pytest -q -m kvrocks

test-install: .venv/installed
	$(WITH_TOOLS) $(BIN)/pytest -q -m install

# A seed mostly waits, so there are more workers than cores.
CHAOS_WORKERS ?= 8
chaos: .venv/installed
	$(SERVER) && KEYSWEEP_TEST_SERVER="$$server" \
		$(BIN)/pytest -q -n $(CHAOS_WORKERS) --dist worksteal -m chaos tests/chaos

bench: .venv/installed
	$(SERVER) && $(BIN)/python -m bench --server "$$server" $(BENCH)

docs: .venv/installed
	$(BIN)/python scripts/write_reference.py
	$(SERVER) && $(BIN)/python scripts/refresh_manual.py --server "$$server"

format: .venv/installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

clean:
	rm -rf .venv .servers .envs build dist

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"keysweep needs Python 3.11 or newer: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
