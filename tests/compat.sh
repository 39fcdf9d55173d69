#!/usr/bin/env bash
# `make compat`: the integration tests on other versions of the stack. Arguments pick rows by name.
# It needs python3.10 and python3.13 on PATH for their rows, and about 20 GB of disk.
set -u
cd "$(dirname "$0")/.."

#     name             python      torch   fbgemm  torchrec
ROWS="torchrec-1.4.0   python3     2.13.0  1.8.0   1.4.0
      torchrec-1.6.1   python3     2.13.0  1.8.0   1.6.1
      torchrec-1.8.0   python3     2.13.0  1.8.0   1.8.0
      torchrec-1.9.2   python3     2.13.0  1.8.0   1.9.2
      no-torchrec      python3     2.13.0  1.8.0   none
      torch-2.14.1     python3     2.14.1  1.9.0   1.9.2
      python-3.10      python3.10  2.13.0  1.8.0   1.8.0
      python-3.13      python3.13  2.13.0  1.8.0   1.8.0"

# What touches torch alone, and what touches TorchRec. The other tests read what these record.
PLAIN=(tests/test_{api,gather,launchers,logs,nothing_lost,torch_features}.py)
TORCHREC=(tests/test_{data_health,evaluation,evictions,failures,missing_targets,plan_checks}.py
          tests/test_{planner_record,replan,sample_jobs,sharding_routes,steps,watching}.py)

results=()
while read -r name python torch fbgemm torchrec; do
    [ $# = 0 ] || [[ " $* " == *" $name "* ]] || continue
    venv=.venv-$python-torch$torch  # rows that differ only in TorchRec share one
    pip="$venv/bin/python -m pip --quiet"
    if ! make env VENV="$venv" PYTHON="$python" TORCH="$torch" FBGEMM_VERSION="$fbgemm"; then
        results+=("$name: did not install")
        continue
    fi
    if [ "$torchrec" = none ]; then
        change=(uninstall --yes torchrec) tests=("${PLAIN[@]}")
    else
        $pip install iopath  # torchrec.datasets needs it in older versions
        change=(install --no-deps "torchrec==$torchrec") tests=("${TORCHREC[@]}")
        [[ $name == torchrec-* ]] || tests+=("${PLAIN[@]}" tests/test_torchrun_failures.py)
    fi
    [[ $name != python-* ]] || tests+=(tests/test_sql.py)  # Python 3.10 gets an older DuckDB
    if $pip "${change[@]}" && "$venv/bin/pytest" -q -n 2 "${tests[@]}" </dev/null; then
        results+=("$name: passed")
    else
        results+=("$name: FAILED")
    fi
done <<< "$ROWS"

printf '%s\n' "${results[@]}"
[[ "${results[*]}" != *FAILED* && "${results[*]}" != *"did not install"* ]]
