PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=

BIN := .venv/bin
GPU_PYTHON ?= $(or $(wildcard $(BIN)/python),$(PYTHON))
SOURCES := src:services/router:services/prefill:services/decode
# Enough to import FlashInfer for the tests. Its full dependencies are gigabytes of CUDA.
FLASHINFER := flashinfer-python==0.6.18.post1 'apache-tvm-ffi>=0.1.9,<0.2' nvidia-ml-py
# An old generator writes stubs that every later protobuf and grpcio runtime accepts.
PROTOC_VERSION := 1.62.3
PROTOC_HOME := .tools/grpcio-tools-$(PROTOC_VERSION)
PROTOC := PYTHONPATH=$(PROTOC_HOME) $(BIN)/python -m grpc_tools.protoc -Iprotos
generate_stubs = $(PROTOC) --python_out=$(1) --pyi_out=$(1) --grpc_python_out=$(1) \
	protos/kvrelay/v1/*.proto

.PHONY: serve test gpu-check lint format stubs check-stubs check-install

serve: .venv/.runtime
	exec $(BIN)/kvrelay serve --model $(MODEL) $(ARGS)

test: lint check-stubs
	$(BIN)/pytest $(ARGS)

# Installs nothing: a GPU host may have no network, so this runs from the source tree.
gpu-check:
	PYTHONPATH="$(SOURCES)$${PYTHONPATH:+:$$PYTHONPATH}" $(GPU_PYTHON) -m benchmarks.gpu_check $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/buf lint
	$(BIN)/lint-imports
	$(BIN)/mypy

format: .venv/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

stubs: $(PROTOC_HOME)
	$(call generate_stubs,src)

check-stubs: $(PROTOC_HOME)
	rm -rf build/stubs && mkdir -p build/stubs
	$(call generate_stubs,build/stubs)
	diff -r -x __init__.py -x __pycache__ build/stubs/kvrelay/v1 src/kvrelay/v1 \
		|| { echo "The stubs are stale: run 'make stubs'."; exit 1; }

check-install:
	PYTHON=$(PYTHON) scripts/check-install.sh

.venv/.torch: constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt torch
	touch $@

.venv/.runtime: .venv/.torch pyproject.toml
	$(BIN)/pip install -c constraints.txt -e .
	touch $@

.venv/.dev: .venv/.torch pyproject.toml
	$(BIN)/pip install -c constraints.txt -e '.[dev]'
	$(BIN)/pip install --no-deps $(FLASHINFER)
	touch $@ .venv/.runtime

$(PROTOC_HOME): | .venv/.torch
	$(BIN)/pip install --no-deps --target $@ grpcio-tools==$(PROTOC_VERSION)
