# Each target sets up what it needs under .venv*. Only Python and make must be there already.
PYTHON ?= python3
BIN := .venv/bin
OLDER_RAYS := 2.44.1 2.49.2 2.52.1 2.55.1 2.58.2
# Python 3.10 has no build of this one, and gets the newest that it has.
NEWEST_RAY := 2.61.0
SMOKE := -m smoke tests/e2e tests/slow/test_proxy_location.py \
	tests/unit/ray_compat/test_names.py tests/unit/ray_compat/test_releases.py
# Each process takes whole files, in their order, and starts a Ray cluster when one needs it.
BY_FILE := --dist loadfile --no-loadscope-reorder
PARALLEL := -n 3 $(BY_FILE)

.PHONY: run test test-e2e test-unit test-ci test-slow test-kubernetes test-generated test-ray-versions test-oldest-ray fuzz lint protos constraints

run: .venv/has-gateway
	$(BIN)/gateway run examples.quickstart:app

# Both halves spend much of their time waiting, so they run side by side. The end-to-end half takes
# longer, so the other one yields to it.
test: .venv/has-dev
	$(MAKE) --jobs 2 --keep-going --output-sync --no-print-directory test-e2e test-unit

test-e2e: .venv/has-dev
	$(BIN)/pytest -n 2 $(BY_FILE) tests/e2e

test-unit: .venv/has-dev
	TEST_FIRST_PORT=12000 nice -n 3 $(BIN)/pytest $(PARALLEL) tests/unit tests/fuzz loadtest/tests examples/plugins

test-ci: .venv/has-dev
	$(BIN)/pytest -n 2 --dist loadfile -m ci

test-slow: .venv/has-dev
	$(BIN)/pytest -m slow

test-kubernetes: .venv/has-dev
	$(BIN)/pytest -m kubernetes tests/kubernetes

test-generated: .venv/has-dev
	$(BIN)/pytest -m slow tests/e2e/generated

fuzz: .venv/has-dev
	$(BIN)/uv pip install --quiet --python .venv atheris
	for target in link_frames stream_messages link_handshake client_connection configuration; do \
		$(BIN)/python -m tests.fuzz $$target || exit; \
	done

test-ray-versions: $(OLDER_RAYS:%=.venv-ray-%/has-dev) .venv/has-dev
	@status=0; for environment in $(^D); do \
		echo "In $$environment"; $$environment/bin/pytest $(PARALLEL) $(SMOKE) || status=1; \
	done; exit $$status

test-oldest-ray: .venv-ray-$(firstword $(OLDER_RAYS))/has-dev
	$(<D)/bin/pytest $(PARALLEL) $(SMOKE)

-include tests/llm/llm.mk tests/agents/agents.mk

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# With the oldest grpcio that we support, so that the code loads on every later one.
protos: $(BIN)/uv
	$(BIN)/uv tool run --python 3.11 --from grpcio-tools==1.66.2 python -m grpc_tools.protoc \
		-I. --python_out=. --grpc_python_out=. $$(git ls-files '*.proto')

constraints: $(BIN)/uv
	$(BIN)/uv pip compile pyproject.toml --extra dev --universal --python-version 3.10 \
		--upgrade --no-header --no-annotate --quiet | grep -v '^ray==' > constraints.txt

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

INSTALL = $(BIN)/uv pip install --quiet --compile-bytecode --python $(@D)

.venv/has-gateway: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --constraint constraints.txt --editable . 'ray<=$(NEWEST_RAY)'
	touch $@

.venv/has-dev: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --constraint constraints.txt --editable '.[dev]' 'ray<=$(NEWEST_RAY)'
	touch $@

# Older Rays fail with the newest FastAPI, protobuf and grpcio, so those are held back here.
.venv-ray-%/has-dev: pyproject.toml constraints.txt Makefile | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(@D)
	grep -v -E '^(fastapi|starlette|proto|grpcio|google|click)' constraints.txt > $(@D)/constraints.txt
	$(INSTALL) --constraint $(@D)/constraints.txt --editable '.[dev]' \
		ray==$* $(if $(filter 2.58.%,$*),,'fastapi<0.130') 'protobuf<7' 'grpcio<1.77'
	touch $@
