# Every target does its own set-up. Environments live in .venvs/, one for each vLLM release.
RELEASES := 0.35.0 0.34.0
VLLM ?= $(firstword $(RELEASES))
PYTHON ?= python3
MODEL ?= $(TEST_MODEL)
DEVICE ?= auto
ARGS ?=
# Compiling every module takes longer than compiling those that get imported, so CI clears this.
COMPILE ?= --compile-bytecode
# Without compiled bytecode, every start of vLLM takes minutes.
unexport PYTHONDONTWRITEBYTECODE

TEST_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
POOLING_MODELS := sentence-transformers/all-MiniLM-L6-v2 cross-encoder/ms-marco-MiniLM-L6-v2
UV := .venvs/uv/bin/uv
BIN := .venvs/vllm-$(VLLM)/bin
# Much of a test is one core importing vLLM. A file stays in one process, to share its engines.
WORKERS ?= 2
PYTEST := $(BIN)/pytest -n $(WORKERS) --dist loadfile --no-loadscope-reorder --durations=25
# Mooncake listens on every interface, so it gets a network that has only loopback.
ISOLATED := $(BIN)/python -m tests.support.network --isolate
SERVING := -m "serving and not full"

.PHONY: serve demo-disagg demo-pool test test-core test-connectors test-serving test-full soak
.PHONY: ci lint bench sweep fits generate constraints env model modelslim modelscope quantizers

serve: env
	ASCEND_OVERLAY=1 ASCEND_OVERLAY_DEVICE=$(DEVICE) VLLM_NO_USAGE_STATS=1 \
		$(BIN)/vllm serve $(MODEL) --host 127.0.0.1 $(ARGS)

demo-disagg demo-pool: model
	PATH="$(CURDIR)/$(BIN):$$PATH" MODEL=$(MODEL) ASCEND_OVERLAY_DEVICE=$(DEVICE) \
		$(ISOLATED) examples/$@.sh $(ARGS)

test: lint test-core test-connectors

test-core: model modelslim
	$(PYTEST) $(ARGS)

test-connectors: model modelslim modelscope
	$(ISOLATED) $(PYTEST) tests/connectors $(ARGS)

# The tests that lean most on the vLLM release.
test-serving:
	$(MAKE) test-core test-connectors ARGS='$(SERVING) $(ARGS)'

# It takes hours, so RESUME=1 goes on with the tests that have not yet passed.
test-full: lint quantizers
	$(if $(RESUME),,rm -f .venvs/passed-on-*)
	$(MAKE) --keep-going $(RELEASES:%=test-full-on-%)

test-full-on-%:
	$(MAKE) --keep-going test-core test-connectors VLLM=$* \
		ARGS='-m "not soak" --passed=.venvs/passed-on-$* $(ARGS)'

# `test`, and `test-serving` on the older releases. Two parts run at once, the longest first, each
# in one process. So no core waits for the end of a run, and a part imports vLLM once a device.
OLDER := $(filter-out $(VLLM),$(RELEASES))
FOLDERS := serving overlay real_torch_npu commands
PARTS := ci-connectors ci-folder-serving $(OLDER:%=ci-core-on-%) $(OLDER:%=ci-connectors-on-%) \
	ci-rest $(patsubst %,ci-folder-%,$(filter-out serving,$(FOLDERS)))
TWO_AT_ONCE := --jobs=2 --output-sync=recurse --no-print-directory

ci: env
	$(MAKE) $(TWO_AT_ONCE) lint model modelslim modelscope $(OLDER:%=.venvs/vllm-%/ready)
	$(MAKE) $(TWO_AT_ONCE) --keep-going $(PARTS) WORKERS=0

ci-connectors:
	$(ISOLATED) $(PYTEST) tests/connectors $(ARGS)

ci-folder-%:
	$(PYTEST) tests/$* $(ARGS)

ci-rest:
	$(PYTEST) $(FOLDERS:%=--ignore tests/%) $(ARGS)

ci-core-on-%:
	$(subst $(VLLM),$*,$(PYTEST)) $(SERVING) $(ARGS)

ci-connectors-on-%:
	$(subst $(VLLM),$*,$(ISOLATED) $(PYTEST)) tests/connectors $(SERVING) $(ARGS)

soak: env
	$(ISOLATED) $(BIN)/pytest tests/connectors -m soak -s $(ARGS)

sweep: env
	$(BIN)/python -m tests.sweep $(ARGS)

fits: env
	REWRITE_FITS=1 $(BIN)/pytest tests/serving/test_published_sizes.py -m 'full or not full' $(ARGS)

lint: env
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: model modelslim
	$(BIN)/python -m benchmarks.startup
	$(BIN)/python -m benchmarks.check
	$(BIN)/python -m benchmarks.launches
	$(BIN)/python -m benchmarks.side_by_side
	$(BIN)/python -m benchmarks.imports --device $(DEVICE)
	$(BIN)/python -m benchmarks.decode --device $(DEVICE) $(ARGS)
	$(BIN)/python -m benchmarks.speculation --device $(DEVICE)
	$(BIN)/python -m benchmarks.lora --device $(DEVICE)
	$(BIN)/python -m benchmarks.long_prefill --device $(DEVICE)
	$(BIN)/python -m benchmarks.quantized
	$(ISOLATED) $(BIN)/python -m benchmarks.transfer
	$(ISOLATED) $(BIN)/python -m benchmarks.layerwise
	$(ISOLATED) $(BIN)/python -m benchmarks.pool
	$(ISOLATED) $(BIN)/python -m benchmarks.pool --model deepseek-v4

generate: $(RELEASES:%=.venvs/vllm-%/ready)
	for release in $(RELEASES); do .venvs/vllm-$$release/bin/ascend-overlay gate $$release || exit; done
	$(BIN)/ascend-overlay list-patches --markdown > PATCHES.md

constraints: | $(UV)
	echo vllm==$(VLLM) | $(UV) pip compile - pyproject.toml --extra mooncake --group dev --quiet \
		--upgrade --python $(PYTHON) --no-header --no-annotate \
		--output-file constraints/vllm-$(VLLM).txt

env: .venvs/vllm-$(VLLM)/ready

# Fetched here, so that the tests can stay offline.
model: env
	for name in $(TEST_MODEL) $(POOLING_MODELS); do $(BIN)/hf download $$name --quiet \
		--include '*.json' --include model.safetensors --include '*.txt' || exit; done

# Huawei's quantizer makes the tests' exports, and `test-full` runs those of the other formats.
# They run on the environment's torch. ModelScope's client stays apart, so that tests can lack it.
modelslim modelscope quantizers: %: .venvs/%/ready

.venvs/modelslim/ready .venvs/modelscope/ready .venvs/quantizers/ready: \
		.venvs/%/ready: constraints/%.txt | env
	$(UV) pip install --quiet --python $(BIN)/python --compile-bytecode --no-deps \
		--target $(@D) --requirement $<
	touch $@

$(UV):
	PYTHON=$(PYTHON) scripts/install-system-packages
	$(PYTHON) -m venv .venvs/uv
	.venvs/uv/bin/pip install --quiet --constraint constraints/vllm-$(firstword $(RELEASES)).txt uv

.venvs/vllm-%/ready: pyproject.toml ascend_overlay.pth constraints/vllm-%.txt | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) $(@D)
	$(UV) pip install --quiet --python $(@D)/bin/python $(COMPILE) \
		--constraint constraints/vllm-$*.txt --reinstall-package ascend-overlay \
		--group dev --editable '.[mooncake]' vllm==$*
	touch $@
