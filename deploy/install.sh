#!/bin/sh
# Installs vLLM, torch, torch-npu and the overlay, with nothing of CUDA, into the environment of
# the first python3 on PATH. These are the Dockerfile's install steps, and they work on a host too.
#
#   VLLM_RELEASE     a supported release of vLLM
#   EXTRAS           the overlay's extras, with commas between them
#   TORCH_INDEX_URL  an index with the CPU builds of torch and torchvision
#   PIP_INDEX_URL    a mirror for everything else
set -eu
project=$(cd "$(dirname "$0")/.." && pwd)
release=${VLLM_RELEASE:-0.35.0}
extras=${EXTRAS-modelscope}
torch=2.13.0 torch_npu=2.13.0 torchvision=0.28.0

fail() {
    echo "install.sh: $*" >&2
    exit 1
}

pins=$project/constraints/vllm-$release.txt
[ -f "$pins" ] || fail "vLLM $release is not supported. Set VLLM_RELEASE to one that constraints/ has."
python=$(command -v python3)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
# The pins are for vLLM's CUDA wheel, which takes another torch.
grep -Ev '^(torch|torchvision|torchaudio|triton|setuptools)==' "$pins" >pins.txt
echo "torch==$torch" >>pins.txt
# Else `import torch` loads torch-npu, which needs a driver that a build does not have.
export TORCH_DEVICE_BACKEND_AUTOLOAD=0
[ -z "${PIP_INDEX_URL:-}" ] || export UV_DEFAULT_INDEX="$PIP_INDEX_URL"

from_torch_index() {
    "$python" -m pip install --no-deps \
        ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} "$@"
}

install() {
    "$python" -m uv pip install --python "$python" --constraint pins.txt "$@"
}

from_torch_index "torch==$torch"
cuda=$("$python" -c "from importlib.metadata import files
print(any(file.name == 'libc10_cuda.so' for file in files('torch')))")
[ "$cuda" = False ] || fail "this torch is a CUDA build. Run \`pip uninstall torch\`, and set" \
    "TORCH_INDEX_URL to the CPU index that PyTorch's \"Get Started\" page gives."

# vLLM's build imports torch, and in an environment of its own would fetch a CUDA build.
"$python" -m pip install --constraint pins.txt uv
install torch "setuptools>=77.0.3,<81" setuptools-scm setuptools-rust wheel
# "empty" compiles nothing, and a failing CARGO leaves out the optional Rust front end. Without
# the cache, so that uv never takes this build for vLLM's own wheel.
VLLM_TARGET_DEVICE=empty CARGO=false \
    install --no-deps --no-cache --no-build-isolation --no-binary vllm "vllm==$release"
install "vllm==$release" "torch-npu==$torch_npu" "$project${extras:+[$extras]}"
# xgrammar asks for Triton, which is for GPUs.
"$python" -m uv pip uninstall --python "$python" triton

from_torch_index "torchvision==$torchvision"
# One that does not load would stop transformers from loading any model.
if ! "$python" -c "import torchvision" 2>/dev/null; then
    "$python" -m pip uninstall --yes torchvision
    echo "install.sh: torchvision does not load beside this torch, and was left out. Models that" \
        "take images need it: set TORCH_INDEX_URL, and run this again." >&2
fi
