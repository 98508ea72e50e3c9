#!/bin/sh
# Checks and times the CUDA back end on a GPU: check_gpu.sh MODEL_DIRECTORY [LLAMA_CPP_BIN_DIRECTORY]
# The benchmarks write 12 GB of random-weight models to MODEL_DIRECTORY. The last one needs torch and peft.
set -eu
model_directory=${1:?usage: check_gpu.sh MODEL_DIRECTORY [LLAMA_CPP_BIN_DIRECTORY]}
root=$(dirname "$0")/..
export ROPEWALK_TEST_DEVICE=cuda

python -m pytest -q -n 4 "$root/tests/backends/cuda"
if command -v compute-sanitizer >/dev/null; then
    for tool in memcheck racecheck; do
        compute-sanitizer --tool "$tool" --error-exitcode 1 \
            python -m pytest -q "$root/tests/backends/cuda" -k "not devices and not models"
    done
else
    echo "compute-sanitizer is not on PATH, so memory accesses and races are not checked." >&2
fi
python "$root/benchmarks/gpu.py" "$model_directory" --profile ${2:+--llama-cpp "$2"}
python "$root/benchmarks/gpu_training.py" "$model_directory"
