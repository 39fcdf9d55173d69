#!/usr/bin/env bash
# `make compat`: the integration tests on other versions of the stack. Arguments pick rows by name,
# and WHOLE=1 runs all of those tests, not only the ones marked `every_torch`.
# The row `torchx` runs the components' tests on TorchX's nightly.
# INSTALL_ONLY=1 runs no test, and TESTS_ONLY=1 takes what that has installed.
# PYTHON stands in for python3.
# It needs python3.10 and python3.13 on PATH for their rows, and about 6 GB of disk for each row.
set -u
cd "$(dirname "$0")/.."
# Python compiles what the tests import, once. pip would compile all of torch, which takes minutes.
unset PYTHONDONTWRITEBYTECODE

# FBGEMM has no build for the newest torch, so TorchRec cannot run there.
#     name         python      torch   fbgemm  torchrec
ROWS="torch-2.5    python3     2.5.1   1.0.0   1.0.0
      torch-2.6    python3     2.6.0   1.1.0   1.1.0
      torch-2.8    python3     2.8.0   1.3.0   1.3.0
      torch-2.11   python3     2.11.0  1.6.0   1.6.1
      torch-2.13   python3.13  2.13.0  1.8.0   1.8.0
      torch-2.14   python3     2.14.1  1.9.0   1.9.2
      torch-2.16   python3     2.16.0  none    none
      torchx       python3     2.13.0  1.8.0   1.8.0
      floors       python3.10  2.6.0   1.1.0   1.1.0"

# The newest torch has another NCCL backend than that of `make gpu`, so its row also runs these.
NCCL_ROW=torch-2.16
NCCL_TESTS=(tests/gpu/test_hangs.py tests/gpu/test_cases.py -k "test_hangs or watchdogs_abort")

# Each dependency at the lowest version that pyproject.toml allows.
floors() {
    sed -n '/^dependencies = \[/,/^\]/s/^ *"\(.*\)>=\([0-9.]*\)".*/\1==\2/p' pyproject.toml
}

install() {
    local pip=("$venv/bin/python" -m pip install --quiet --no-compile --no-warn-conflicts)
    [ -e "$venv/pyvenv.cfg" ] || "$python" -m venv "$venv" || return
    "${pip[@]}" "torch==$torch" numpy tqdm || return
    if [ "$torchrec" != none ]; then
        # torchrec asks for the CUDA build of FBGEMM, whose files would overwrite the CPU build's.
        "${pip[@]}" "torch==$torch" "fbgemm-gpu-cpu==$fbgemm" tensordict torchmetrics==1.0.3 \
            pyre-extensions iopath && "${pip[@]}" --no-deps "torchrec==$torchrec" || return
    fi
    "${pip[@]}" -e ".[torchx,test]" "$@" || return
    if [ "$name" = torchx ]; then
        # The nightly is another distribution of the same package, so the release has to go first.
        "$venv/bin/python" -m pip uninstall --quiet --yes torchx torchx-nightly &&
            "${pip[@]}" torchx-nightly || return
    fi
    # This compiles most of what the tests import, which each of their workers would do at once.
    [ "$torchrec" = none ] || "$venv/bin/python" -W ignore -c "import torchrec.distributed" || return
    # Installing distlog must have left torch alone.
    "$venv/bin/python" -c "import torch; assert torch.__version__.startswith('$torch')"
}

run_tests() {
    local -x PATH=$venv/bin:$PATH
    local status=0
    pytest -q -n 2 "${tests[@]}" || status=1
    if [ "$name" = "$NCCL_ROW" ]; then
        tests/fake_gpu/run python pytest -q -n 3 "${NCCL_TESTS[@]}" || status=1
    fi
    return $status
}

results=()
while read -r name python torch fbgemm torchrec; do
    [ $# = 0 ] || [[ " $* " == *" $name "* ]] || continue
    venv=$PWD/.venv-$name pins=()
    [ "$python" != python3 ] || python=${PYTHON:-python3}
    # What touches torch or TorchRec. The other tests read what these record, with the other
    # dependencies, and so run at the floors.
    tests=(tests/{integrations,launchers,node,recording,runtime,transport})
    [ "$torchrec" = none ] || tests+=(tests/replan)
    [ -n "${WHOLE:-}" ] || tests+=(-m every_torch)
    if [ "$name" = floors ]; then
        mapfile -t pins < <(floors)
        tests=(tests/{analysis,cli,export,merge,report,store} tests/integrations/logs)
    fi
    [ "$name" != torchx ] || tests=(tests/components)
    if [ -z "${TESTS_ONLY:-}" ] && ! install "${pins[@]}" </dev/null; then
        results+=("$name: did not install")
    elif [ -n "${INSTALL_ONLY:-}" ]; then
        results+=("$name: installed")
    elif run_tests </dev/null; then
        results+=("$name: passed")
    else
        results+=("$name: FAILED")
    fi
done <<< "$ROWS"

printf '%s\n' "${results[@]}"
[[ ${#results[@]} != 0 && "${results[*]}" != *FAILED* && "${results[*]}" != *"did not install"* ]]
