# Every target does its own set-up. Environments live in .venvs/, one for each vLLM release.
RELEASES := 0.35.0 0.34.0
VLLM ?= $(firstword $(RELEASES))
PYTHON ?= python3

UV := .venvs/uv/bin/uv
ENV := .venvs/vllm-$(VLLM)

.PHONY: env

env: $(ENV)/ready

$(UV):
	$(PYTHON) -m venv .venvs/uv
	.venvs/uv/bin/pip install --quiet --constraint constraints/vllm-$(VLLM).txt uv

# Without compiled bytecode, every start of vLLM takes minutes.
.venvs/vllm-%/ready: pyproject.toml ascend_overlay.pth constraints/vllm-%.txt | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) $(@D)
	$(UV) pip install --quiet --python $(@D)/bin/python --compile-bytecode \
		--constraint constraints/vllm-$*.txt --reinstall-package ascend-overlay \
		--group dev --editable . vllm==$*
	touch $@
