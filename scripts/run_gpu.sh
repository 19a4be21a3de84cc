#!/usr/bin/env bash
# Runs every GPU backend and the zoo side by side, and stops within ten minutes.
#
#   scripts/run_gpu.sh [OUTPUT_FOLDER]
#
# Uses whatever prepare_gpu_bundle.sh left in gpu-bundle/. Writes log.txt and reports.tar.gz.
# DEVICE, SECONDS_EACH and BACKENDS change what runs. Exits 0 only if every job did.
set -uo pipefail
cd "$(dirname "$0")/.."
out=${1:-attncheck-report}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$out" "$work/reports"
for archive in gpu-bundle/*.tar.xz; do [ ! -f "$archive" ] || tar -C "$work" -xf "$archive"; done
for wheel in gpu-bundle/*.whl; do [ ! -f "$wheel" ] || python -m zipfile -e "$wheel" "$work/flash2"; done
export ZOO_DEVICE=${DEVICE:-cuda} OMP_NUM_THREADS=1

job() {
    local name=$1 library=$2
    shift 2
    # flash-attn 2 and 4 share file names, so each job sees one of them at most.
    PYTHONPATH="$PWD:$work/harness:$work/$library:$work/$library/nvidia_cutlass_dsl/dsl_packages" \
        timeout --signal INT --kill-after 30 520 python "$@" >"$work/reports/$name.txt" 2>&1
    echo "$name: exit $?" >>"$work/statuses"
}

for backend in ${BACKENDS:-sdpa sdpa-flash sdpa-efficient sdpa-cudnn mha varlen nested flex-compiled \
    xformers xformers-cutlass xformers-flash xformers-flash3 xformers-splitk flash flash4}; do
    case $backend in flash) library=flash2 ;; flash4) library=flash4 ;; *) library=none ;; esac
    job "$backend" "$library" -m attncheck run "$backend" --device "$ZOO_DEVICE" --time "${SECONDS_EACH:-240}" \
        --report "$work/reports/$backend" &
done
job zoo-correct none benchmarks/false_alarms.py --steps "${ZOO_STEPS:-2000}" &
for part in 1 2; do
    job "zoo-faults-$part" none benchmarks/score.py measure "$work/reports/zoo.jsonl" --tool attncheck \
        --kernels faults --every "${ZOO_EVERY:-1}" --part "$part/2" &
done
wait
job zoo-score none benchmarks/score.py summary "$work/reports/zoo.jsonl"

tail -n +1 "$work"/reports/*.txt >"$out/log.txt"
tar -C "$work" -czf "$out/reports.tar.gz" reports
cat "$work/reports/zoo-score.txt" "$work/reports/zoo-correct.txt"
sort "$work/statuses"
! grep -qv 'exit 0$' "$work/statuses"
