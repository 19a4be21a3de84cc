#!/usr/bin/env bash
# Packs what run_gpu.sh needs on a machine that has torch and a GPU but no network.
#
#   scripts/prepare_gpu_bundle.sh [PYTHON_VERSION]      that of the GPU machine; 3.12 by default
#
# Writes three archives into gpu-bundle/: harness (with xformers and the engines' kernel files), flash2-source and flash4.
# SKIP_FLASH4=1 leaves out the last, which takes minutes to pack.
set -euo pipefail
cd "$(dirname "$0")/.."
python_version=${1:-3.12}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p gpu-bundle

fetch() {
    local name=$1
    shift
    pip install --quiet --no-compile --target "$work/$name" --python-version "$python_version" --only-binary=:all: \
        --platform=manylinux_2_{34,28,27}_x86_64 --platform=manylinux2014_x86_64 "$@"
}

pack() {
    tar -C "$work" -cf - "$1" | xz --x86 --lzma2=preset=6,dict=64MiB >"gpu-bundle/$1.tar.xz"
    du -h "gpu-bundle/$1.tar.xz"
}

mapfile -t needed < <(python -c '
import tomllib
for requirement in tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"]:
    if not requirement.startswith(("torch", "numpy")):
        print(requirement)')
fetch harness "${needed[@]}" einops
fetch harness --no-deps xformers==0.0.35
# xformers links against CUDA 12's runtime, which a torch that was built for CUDA 13 does not bring.
fetch runtime --no-deps nvidia-cuda-runtime-cu12
mkdir "$work/harness/lib"
cp "$work"/runtime/nvidia/cuda_runtime/lib/libcudart.so.12 "$work/harness/lib"
fetch engines --no-deps vllm==0.36.0 sglang==1.0.1
(cd "$work/engines" && cp --parents -t "$work/harness" {vllm,sglang}-*.dist-info/METADATA \
    vllm/v1/{kv_cache_interface,attention/ops/triton_{unified_attention,attention_helpers}}.py \
    sglang/kernels/ops/attention/{extend_attention,decode_attention,score_mod,dflash_block_splitkv}.py)
pack harness

# Reading an sdist's metadata runs its setup.py, which imports torch.
FLASH_ATTENTION_SKIP_CUDA_BUILD=TRUE pip download --quiet --no-deps --no-build-isolation -d "$work" flash-attn==2.8.3.post2
mkdir "$work/flash2-source"
tar -C "$work/flash2-source" --strip-components=1 -xf "$work"/flash_attn-*.tar.gz
pack flash2-source

if [ -z "${SKIP_FLASH4:-}" ]; then
    fetch flash4 --no-deps --upgrade flash-attn-4==4.0.0b45 quack-kernels==0.6.5 apache-tvm-ffi torch-c-dlpack-ext \
        nvidia-cutlass-dsl{,-libs-base,-libs-core,-libs-cu13}==4.9.1
    pack flash4
fi
