PYTHON ?= python3
EXTRAS ?= dev,openvino,tensorflow,torch
BIN := .venv/bin
INSTALLED := .venv/installed-$(EXTRAS)

.PHONY: run test lint install conformance bench messages constraints soak
.PHONY: compose-check chart-check clients-check install-check chaos fuzz gpu-check

run: install
	$(BIN)/tensorkiln serve --models models $(ARGS)

test: install
	$(BIN)/pytest --numprocesses logical --maxprocesses 4 $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

conformance: install
	$(BIN)/python -m tests.conformance $(ARGS)

# Needs Docker. VARIANT is slim, gpu or cluster.
compose-check: export COMPOSE_FILE ?= docker-compose.yml$(VARIANT:%=:docker/compose.%.yml)
compose-check: install
	$(BIN)/pytest tests/deployment/check_compose.py $(ARGS)

# Needs helm, kubectl, kube-apiserver, etcd and openssl.
chart-check: install
	$(BIN)/pytest tests/deployment/check_chart.py $(ARGS)

# Installs KServe into a venv of its own. perf_analyzer is used if it is on the PATH.
clients-check: install
	$(BIN)/pytest tests/check_clients.py $(ARGS)

install-check: install
	$(BIN)/pytest tests/deployment/check_installs.py $(ARGS)

soak: install
	$(BIN)/python -m tests.soak $(ARGS)

chaos: install
	$(BIN)/python -m tests.chaos $(ARGS)

# The fuzz tests of the suite, fifty times as long. Give another SEED for other inputs.
fuzz: install
	FUZZ_SCALE=50 FUZZ_SEED=$(or $(SEED),1) $(BIN)/pytest tests/fuzz $(ARGS)

bench: install
	$(BIN)/python -m benchmarks $(ARGS)

# Needs an NVIDIA GPU, a CUDA build of torch, and wrk.
gpu-check:
	$(MAKE) install EXTRAS=$(EXTRAS),cuda,gpu-check
	$(BIN)/tensorkiln doctor
	$(BIN)/pytest tests/test_gpu.py
	$(BIN)/python -m benchmarks --suites gpu $(ARGS)

# After a change to a .proto file.
messages: install
	cd service/tensorkiln/protocols/messages && $(CURDIR)/$(BIN)/python -m grpc_tools.protoc -I. -oall.binpb *.proto

# A confined child cannot write bytecode, and would compile its modules afresh for each upload.
install: $(INSTALLED)
	@$(BIN)/python -m compileall -q service

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed; name one with PYTHON=")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.$(if $(EXTRAS),[$(EXTRAS)])'
	@# On all cores, where pip would use one. Like pip, pass over files that do not compile.
	@$(BIN)/python -m compileall -qq -j 0 -x '/tests/' .venv/lib 2> /dev/null || true
	touch $@

# Pins what .venv holds now. Plain onnxruntime follows the version of onnxruntime-gpu.
constraints:
	$(BIN)/pip list --format freeze --exclude-editable --exclude pip --exclude setuptools \
		| sed -e 's/+.*//' -e '/^onnxruntime-gpu/{p;s/-gpu//;}' > constraints.txt
