# Every target installs what it needs: Debian packages, and the rest in .venv and .tools.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check
OFFLINE := $(BIN)/python scripts/loopback.py
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
TEST_MODELS := openai-community/gpt2 sentence-transformers/all-MiniLM-L6-v2
RAY_TESTS := tests/autoscaling tests/fleet tests/serve tests/test_demo.py
export RAY_CKPT_CRIU ?= $(CURDIR)/.tools/criu/bin/criu

.PHONY: demo test test-ray test-rest test-oldest-ray quick lint

demo: .tools/demo.done .tools/package.done
	$(OFFLINE) $(BIN)/python examples/demo.py

# Two lanes side by side, each in a network of its own.
test: lint .tools/slow.done
	$(MAKE) --jobs=2 --keep-going --output-sync test-ray test-rest

test-ray:
	$(OFFLINE) $(BIN)/pytest --durations=10 $(RAY_TESTS)
	scripts/check-install.sh

test-rest:
	$(OFFLINE) $(BIN)/pytest --durations=10 $(addprefix --ignore=,$(RAY_TESTS))

test-oldest-ray: .tools/oldest-ray.done .tools/package.done
	$(OFFLINE) .tools/oldest-ray/bin/pytest -rs tests/serve/test_conformance.py

quick: lint
	$(OFFLINE) $(BIN)/pytest -m "not slow"

lint: .tools/test.done .tools/package.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check --quiet .
	$(BIN)/mypy

.tools/base.done:
	scripts/get-system-packages.sh ca-certificates gcc libc6-dev passt python3-venv
	scripts/get-criu.sh .tools/criu
	$(PYTHON) -m venv .venv
	touch $@

.tools/package.done: .tools/base.done pyproject.toml setup.py $(wildcard native/*.h native/*/*)
	$(PIP) --editable .
	$(BIN)/python -m compileall -q ray_ckpt sglang_ext
	touch $@

.tools/demo.done: .tools/base.done requirements/demo.txt
	$(PIP) --requirement requirements/demo.txt
	$(BIN)/python scripts/get-models.py $(DEMO_MODEL)
	touch $@

.tools/test.done: .tools/demo.done requirements/test.txt
	scripts/get-system-packages.sh git iproute2 sudo
	$(PIP) --requirement requirements/test.txt
	touch $@

.tools/slow.done: .tools/test.done .tools/package.done $(wildcard scripts/get-se* scripts/*sglang*)
	$(BIN)/python scripts/get-models.py $(TEST_MODELS)
	scripts/get-seaweedfs.sh .tools/seaweedfs
	test -x .tools/seaweedfs/bin/weed || $(PIP) "moto[server]"
	scripts/get-sglang.sh .tools/sglang
	touch $@

.tools/oldest-ray.done: .tools/base.done requirements/oldest-ray.txt
	$(PYTHON) -m venv .tools/oldest-ray
	.tools/oldest-ray/bin/pip install --quiet --requirement requirements/oldest-ray.txt --editable .
	touch $@
