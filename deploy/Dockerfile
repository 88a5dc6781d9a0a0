# docs/containers.md says how to build and run this.
# In the tag, 910b is for an A2. The other chips' images have 310p or a3 there.
ARG BASE_IMAGE=ascendai/cann:9.1.0-910b-ubuntu22.04-py3.12
FROM ${BASE_IMAGE}

# torch.compile needs g++, and Mooncake's wheel links the libraries.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ libcurl4 libibverbs1 libnuma1 \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/ascend-overlay
COPY pyproject.toml README.md LICENSE ascend_overlay.pth ./
COPY ascend_overlay ascend_overlay
COPY patches patches
COPY version_gates version_gates
COPY constraints constraints
COPY deploy deploy

# install.sh describes these.
ARG VLLM_RELEASE
ARG EXTRAS=modelscope
ARG TORCH_INDEX_URL
ARG PIP_INDEX_URL
RUN PIP_NO_CACHE_DIR=1 UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 sh deploy/install.sh

ENV ASCEND_OVERLAY=1
WORKDIR /workspace
EXPOSE 8000
ENTRYPOINT ["bash", "/opt/ascend-overlay/deploy/entrypoint.sh"]
CMD ["ascend-overlay", "doctor"]
