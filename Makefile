# TensorFlow, which the tests and benchmarks need, has no build for a later Python than this file names.
PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
BIN := .venv/bin
export PATH := $(PATH):$(CURDIR)/.tools/servers/bin:$(CURDIR)/.tools/azurite/node_modules/.bin

# The tests start hundreds of processes, each of which would compile the package again.
unexport PYTHONDONTWRITEBYTECODE
export CAFFE2_PYTHON ?= $(CURDIR)/.tools/caffe2/bin/python

.PHONY: demo test lint servers docs interop soak bench

# make demo URL=s3://bucket/demo.pt
demo: .venv/installed
	$(BIN)/python examples/demo.py $(if $(URL),'$(URL)')

test: lint docs servers
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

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
		npm install --silent --prefix .tools/azurite azurite@3.38.0 || true; fi
	@command -v weed >/dev/null || $(BIN)/pip install -q "moto[server]"

docs: .venv/installed-for-tests
	$(BIN)/mkdocs build

interop: .venv/installed-for-tests $(CAFFE2_PYTHON)
	$(BIN)/pytest -m interop

# make soak FUZZ=60 ARGS="-k killed". The fuzzer keeps its inputs in .tools/fuzz.
FUZZ ?= 600
PARSERS ?= archive pickle header distributed keyed tfrecord example minidb blob
soak: .venv/installed-for-tests servers
	SOAK=1 $(BIN)/pytest -m soak -s --timeout 3600 $(ARGS)
	$(BIN)/pip install -q atheris
	for parser in $(PARSERS); do $(BIN)/python -m tests.support.fuzz $$parser $(FUZZ) .tools/fuzz || exit; done

# make bench ARGS="--rounds 3 load save"
bench: .venv-bench/installed $(CAFFE2_PYTHON)
	.venv-bench/bin/python -m benchmarks $(ARGS)

# The real Caffe2, which needs an old Python.
$(CURDIR)/.tools/caffe2/bin/python:
	micromamba create -y -q -p "$(CURDIR)/.tools/caffe2" -c conda-forge python=3.9 pip
	"$@" -m pip install -q "numpy<1.24" "protobuf<3.21" future six typing_extensions \
		&& "$@" -m pip install -q --no-deps torch==1.8.1 || { rm -rf .tools/caffe2; false; }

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
