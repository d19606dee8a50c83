#!/usr/bin/env bash
# Test and time logitkit on an NVIDIA GPU, with no network:  bash scripts/gpu.sh FOLDER [STAGE...]
# The stages are quick, tests, huge and benchmark (default: all).
# docs/gpu.md lists what must be installed.
set -u
out=$(realpath -m "${1:?usage: bash scripts/gpu.sh FOLDER [quick] [tests] [huge] [benchmark]}")
shift
cd "$(dirname "$0")/.." && mkdir -p "$out" || exit
export PYTHONPATH="src${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1
export XLA_PYTHON_CLIENT_PREALLOCATE=false PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
python=${PYTHON:-python3}
cores=$(nproc)
gpus=(--backend=cupy --backend=torch-cuda --backend=jax-cuda)
: >"$out/summary.txt"

# step NAME PYTHON_ARGUMENTS...: log to NAME.log, and add a line to the summary.
step() {
    local log="$out/$1.log" start=$SECONDS result=ok
    "$python" "${@:2}" >>"$log" 2>&1 || result=FAILED
    echo "$result $1 ($((SECONDS - start)) s): $(tail -n 1 "$log")" | tee -a "$out/summary.txt"
}

# suite NAME SIXTEENTHS_OF_THE_CORES PYTEST_ARGUMENTS...
suite() {
    OMP_NUM_THREADS=1 step "$1" -m pytest -q --tb=short --durations=10 -p xdist -p no:cacheprovider \
        -n $(((cores * $2 + 15) / 16)) --dist=worksteal "${@:3}"
}

quick() {
    rm -f "$out"/quick-*.log
    for library in cupy torch-cuda jax-cuda; do
        suite "quick-$library" 5 tests/gpu/test_quick.py "--backend=$library" &
    done
    wait
}

tests() {
    rm -f "$out"/{cupy,torch-cuda,jax-cuda,card,check}.log
    # The C++ kernels need not be built, and tensors without values need no card.
    local shared=(tests --ignore=tests/test_kernels.py --ignore=tests/test_torch_devices.py)
    # Most of the time is compiling, so each library gets all of the cores in turn.
    for library in torch-cuda cupy jax-cuda; do
        suite "$library" 16 "${shared[@]}" "--backend=$library"
    done
    suite card 16 tests/gpu/test_card.py "${gpus[@]}" -rPfE
    suite card 16 tests/gpu/test_{parts,sampler,tiles}.py --backend=cupy --backend=torch-cuda
    suite check 16 tests/together/test_agreement.py --backend=numpy "${gpus[@]}"
    step check -m logitkit check --full
}

huge() {
    suite card 0 tests/gpu/test_huge.py "${gpus[@]}"
}

benchmark() {
    rm -f "$out/benchmark.log"
    step benchmark -m benchmarks grid --device cuda --quick --minutes 5 --out "$out"
}

for stage in ${@:-quick tests huge benchmark}; do
    case $stage in
    quick | tests | huge | benchmark) "$stage" ;;
    *) echo "no stage named $stage" >&2 && exit 2 ;;
    esac
done
! grep -q ^FAILED "$out/summary.txt"
