PYTHON ?= python3
BIN := .venv/bin
export PATH := $(PATH):$(CURDIR)/.tools/servers/bin:$(CURDIR)/.tools/azurite/node_modules/.bin

.PHONY: demo test lint servers bench

# make demo URL=s3://bucket/demo.pt
demo: .venv/installed
	$(BIN)/python examples/demo.py $(if $(URL),'$(URL)')

test: lint servers
	$(BIN)/pytest $(ARGS)

lint: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests say which servers they had to do without. With CI set, they fail instead.
servers: .venv/installed
	@if ! { command -v weed && command -v minio; } >/dev/null && command -v micromamba >/dev/null; then \
		micromamba create -y -q -p "$(CURDIR)/.tools/servers" -c conda-forge seaweedfs minio-server || true; fi
	@if ! command -v azurite-blob >/dev/null && command -v npm >/dev/null; then \
		npm install --silent --prefix .tools/azurite azurite@3.35.0 || true; fi
	@command -v weed >/dev/null || $(BIN)/pip install -q "moto[server]"

# make bench ARGS="--rounds 3 load save"
bench: .venv-bench/installed
	.venv-bench/bin/python -m benchmarks $(ARGS)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e .
	touch $@

.venv/installed-for-tests: .venv/installed
	$(BIN)/pip install -q -e ".[test]"
	touch $@

.venv-bench/installed: pyproject.toml benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install -q -e . -r benchmarks/requirements.txt
	touch $@
