# Every target installs what it needs: Debian packages, and the rest in .venv and .tools.
# Debian 12's own Python comes first. It is built with profile-guided optimisation, which makes it
# faster than one that pyenv compiles.
export PYTHON ?= $(if $(filter python3.11,$(shell readlink /usr/bin/python3)),/usr/bin/)python3
export RAY_CKPT_CRIU ?= $(CURDIR)/.tools/criu/bin/criu
BIN := .venv/bin
OFFLINE := $(BIN)/python scripts/loopback.py
PARALLEL := $(MAKE) --no-print-directory --jobs=4 --output-sync
# The model of `make demo`. To serve another, run `make demo MODEL=NAME` with a name or a folder.
MODEL := openai-community/gpt2
TEST_MODELS := sentence-transformers/all-MiniLM-L6-v2
LONG_MODELS := HuggingFaceTB/SmolLM2-135M-Instruct openai-community/gpt2 openai/whisper-tiny

# Servers with an environment of their own. Each NAME has requirements/NAME.txt, tests/NAME/, and
# scripts/get-NAME.sh, which builds .tools/NAME.
SERVERS := sglang vllm
SERVER_STAMPS := $(SERVERS:%=.tools/%.done)

# Groups of tests that run side by side, each in a network of its own.
GROUPS := test-servers test-ray test-gpu test-inputs test-store test-rest
servers_TESTS := $(SERVERS:%=tests/%) tests/ray_llm
ray_TESTS := tests/fleet tests/serve tests/test_demo.py
gpu_TESTS := tests/bench tests/gateway tests/gpu tests/pool
inputs_TESTS := tests/inputs
store_TESTS := tests/cli tests/store
rest_TESTS := $(addprefix --ignore=,$(foreach group,$(GROUPS:test-%=%),$($(group)_TESTS)))
MARKS := not long

.PHONY: demo quick lint test test-long test-install test-oldest-ray $(GROUPS)

# The demo runs without a network, so its model is downloaded first.
demo: export DEMO_MODEL = $(MODEL)
demo: .tools/criu.done .tools/demo.done
	$(BIN)/python scripts/get-models.py -- "$$DEMO_MODEL"
	$(OFFLINE) $(BIN)/python examples/demo.py --model="$$DEMO_MODEL"

quick: lint .tools/criu.done
	$(OFFLINE) $(BIN)/pytest -m "not slow and not long"

# It may run beside the tests, whose engines can notice a new entry in the project's top folder.
lint: .tools/test.done
	$(BIN)/ruff check --no-cache .
	$(BIN)/ruff format --check --quiet --no-cache .
	$(BIN)/mypy --cache-dir=.tools/mypy

# Set-up ends before any test starts: it rebuilds the native libraries, which the lookup key covers.
# A group spends much of its time waiting, so all run at once. The lint starts when one has ended.
test:
	$(PARALLEL) .tools/slow.done
	$(PARALLEL) --jobs=$(words $(GROUPS)) --keep-going $(GROUPS) lint

test-long:
	$(PARALLEL) .tools/slow.done .tools/long.done
	$(PARALLEL) --jobs=2 --keep-going MARKS=long $(GROUPS) test-install

# A group may have no long tests, which pytest reports with status 5.
$(GROUPS): .tools/slow.done
	$(OFFLINE) $(BIN)/pytest --durations=10 -m "$(MARKS)" $($(@:test-%=%)_TESTS) \
		|| [ "$$? $(MARKS)" = "5 long" ]

test-install: .tools/criu.done .tools/test.done
	scripts/check-install.sh

test-oldest-ray: .tools/criu.done .tools/oldest-ray.done
	$(OFFLINE) .tools/oldest-ray/bin/pytest -rs tests/serve/test_conformance.py

.tools/system.done:
	scripts/get-system-packages.sh bindfs ca-certificates curl e2fsprogs erofs-utils g++ gcc git \
		gpg gpg-agent iproute2 libc6-dev libgnutls28-dev libssl-dev nodejs openssl passt \
		python3-venv squashfs-tools sudo uuid-dev
	mkdir -p .tools
	touch $@

# CRIU and pasta come from the command that users run. They are copied out of its private folder,
# because some tests run them as another user.
.tools/criu.done: ray_ckpt/cli/programs.json | .tools/package.done
	env -u RAY_CKPT_CRIU XDG_DATA_HOME="$(CURDIR)/.tools/data" $(BIN)/ray-ckpt setup
	rm -rf .tools/criu
	cp -RL .tools/data/ray-ckpt/programs .tools/criu
	touch $@

.tools/package.done: .tools/system.done pyproject.toml setup.py $(wildcard native/*.h native/*/*)
	scripts/install.sh .venv --reinstall-package ray-ckpt --editable .
	$(BIN)/python -m compileall -q ray_ckpt sglang_ext vllm_ext
	touch $@

.tools/demo.done: requirements/demo.txt | .tools/criu.done
	scripts/install.sh .venv --requirement $<
	$(BIN)/python -m compileall -qq -j0 .venv/lib || true  # or compiling would count as cold start
	touch $@

# It waits for `ray-ckpt setup`, which must not run while the packages in .venv are changing.
.tools/test.done: requirements/test.txt requirements/demo.txt | .tools/criu.done
	scripts/install.sh .venv --requirement $<
	touch $@

.tools/s3.done: scripts/get-seaweedfs.sh | .tools/test.done
	$< .tools/seaweedfs
	test -x .tools/seaweedfs/bin/weed || scripts/install.sh .venv "moto[server]"
	touch $@

.tools/models.done: | .tools/test.done
	$(BIN)/python scripts/get-models.py $(TEST_MODELS)
	touch $@

# An import writes the bytecode of the modules that it needs. Otherwise all groups would compile
# them at the same time, and so would each engine of a quick test, which writes no bytecode.
.tools/bytecode.done: .tools/test.done | .tools/s3.done
	$(OFFLINE) $(BIN)/python -c "import aiohttp.web, hypothesis, openai, pytest, ray.serve, s3fs"
	$(OFFLINE) $(BIN)/python -c "from transformers import AutoModelForCausalLM, LlamaForCausalLM"
	touch $@

.tools/long.done: requirements/long.txt requirements/web-servers.txt | .tools/test.done
	scripts/install.sh .venv --requirement $<
	scripts/get-system-packages.sh chromium default-jdk-headless espeak-ng nginx-light systemd
	scripts/install.sh .tools/web-servers --requirement requirements/web-servers.txt
	micromamba create --yes --quiet --prefix "$(CURDIR)/.tools/conda" --override-channels \
		-c conda-forge 'llama.cpp=*=cpu*' docker-compose
	$(BIN)/python scripts/get-models.py $(LONG_MODELS)
	touch $@

.tools/vllm.done: $(wildcard scripts/vllm_cpu_rig/*.py)
$(SERVER_STAMPS): .tools/%.done: scripts/get-%.sh requirements/%.txt pyproject.toml | .tools/package.done
	$< .tools/$*
	touch $@

.tools/slow.done: .tools/criu.done .tools/bytecode.done .tools/s3.done .tools/models.done $(SERVER_STAMPS)
	touch $@

.tools/oldest-ray.done: requirements/oldest-ray.txt | .tools/package.done
	scripts/install.sh .tools/oldest-ray --requirement $< --editable .
	touch $@
