#!/usr/bin/env bash
# Runs GPU backends and the zoo side by side, in steps that each end within STEP_SECONDS.
#
#   scripts/run_gpu.sh OUTPUT_FOLDER [JOB...]      a job is a backend's name, zoo-correct or zoo-faults
#
# Jobs go on in the background after a step. Run it again to wait for them, or to add jobs and parts of the bundle.
# Each step writes the results so far. It exits 0 only if every job has ended, and with 0.
set -uo pipefail
cd "$(dirname "$0")/.."
out=$(realpath -m "${1:?give a folder for the results}")
shift
export WORK=${WORK:-${TMPDIR:-/tmp}/attncheck-gpu} ZOO_DEVICE=${DEVICE:-cuda} PYTHONUNBUFFERED=1 OMP_NUM_THREADS=1
end=$((SECONDS + ${STEP_SECONDS:-540}))
most_wanted=(flash sdpa xformers vllm sglang sdpa-cudnn sdpa-efficient sdpa-flash flash4 varlen flex-compiled xformers-cutlass
    xformers-flash xformers-splitk mha nested jax-cuda zoo-correct zoo-faults)
jobs=("$@")
[ -d "$WORK/jobs" ] || [ $# -gt 0 ] || jobs=("${most_wanted[@]}")
mkdir -p "$out" "$WORK/jobs"

unpack_bundle() {
    local archive
    for archive in gpu-bundle/*.tar.xz; do
        [ ! -f "$archive" ] || [ -d "$WORK/$(basename "$archive" .tar.xz)" ] || tar -C "$WORK" -xf "$archive"
    done
}

build_flash2() {
    if python -c 'import sys, torch; sys.exit(torch.__version__ < "2.14")'; then  # from then on its headers need C++20
        sed -i s/c++17/c++20/ "$WORK/flash2-source/setup.py"
    fi
    # Left uncompressed, the kernels pack into a far smaller archive.
    FLASH_ATTN_CUDA_ARCHS=$(python -c 'import torch; print(10 * torch.cuda.get_device_capability()[0])') \
        FLASH_ATTENTION_FORCE_BUILD=TRUE MAX_JOBS=${MAX_JOBS:-$(nproc --all)} NVCC_THREADS=1 NVCC_APPEND_FLAGS=--no-compress \
        nice python -m pip install -v --no-build-isolation --no-deps --no-index --no-compile \
        --target "$WORK/flash2" "$WORK/flash2-source" &&
        tar -C "$WORK" -cf - flash2 | xz -T0 --block-size=32MiB >"$WORK/flash2.tar.xz"
}

run_job() {
    local library=none
    case $1 in flash) library=flash2 ;; flash4) library=flash4 ;; esac
    # flash-attn 2 and 4 share file names, so each job sees one of them at most.
    export PYTHONPATH="$PWD:$WORK/harness:$WORK/$library:$WORK/$library/nvidia_cutlass_dsl/dsl_packages"
    export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$WORK/harness/lib"
    while [ $library = flash2 ] && [ -f "$WORK/jobs/build.log" ] && [ ! -f "$WORK/jobs/build.status" ]; do sleep 1; done
    # A run that is interrupted still writes its report.
    local python=(timeout --signal INT --kill-after 60 "${JOB_SECONDS:-1500}" python)
    case $1 in
        build) build_flash2 ;;
        zoo-correct) "${python[@]}" benchmarks/false_alarms.py --steps "${ZOO_STEPS:-500}" ;;
        zoo-faults)
            "${python[@]}" benchmarks/score.py measure "$WORK/jobs/zoo.jsonl" --tool attncheck --kernels faults \
                --every "${ZOO_EVERY:-4}" && python benchmarks/score.py summary "$WORK/jobs/zoo.jsonl"
            ;;
        *) "${python[@]}" -m attncheck run "$1" --device "$ZOO_DEVICE" --report "$WORK/jobs/$1" ${RUN_OPTIONS:-} ;;
    esac
}

start() {
    [ ! -f "$WORK/jobs/$1.log" ] || return 0
    touch "$WORK/jobs/$1.log"
    setsid bash -c 'run_job "$1"; echo $? >"$WORK/jobs/$1.status"' job "$1" >"$WORK/jobs/$1.log" 2>&1 </dev/null &
}

statuses() {
    local log
    for log in "$WORK"/jobs/*.log; do
        echo "$(basename "$log" .log): $(cat "${log%.log}.status" 2>/dev/null || echo running)"
    done
}

export -f build_flash2 run_job
unpack_bundle
[ ! -d "$WORK/flash2-source" ] || [ -d "$WORK/flash2" ] || start build
for job in "${jobs[@]}"; do start "$job"; done
while [ $SECONDS -lt $end ] && [[ $(statuses) == *running* ]]; do sleep 1; done

# The tensors of a finding at production size stay behind. Its finding.json says how to build them.
(cd "$WORK" && find jobs -type f ! \( -name '*.npz' -size +256k \) | tar -czf "$out/jobs.tar.gz" -T -)
if [ "$(cat "$WORK/jobs/build.status" 2>/dev/null)" = 0 ]; then
    split -d -b 16M "$WORK/flash2.tar.xz" "$out/flash2.tar.xz."
fi
statuses | tee "$out/statuses.txt"
! grep -qv ': 0$' "$out/statuses.txt"
