#!/usr/bin/env bash
# `make sanitized`: the tests of the core in C, under the address and undefined-behaviour sanitizers.
# Its argument is a Python that has pytest and distlog's dependencies. It needs gcc.
set -euo pipefail
python=$1 root=$(cd "$(dirname "$0")/.." && pwd) copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT

# In a copy, since no other process could load this build.
cp -a "$root/distlog" "$copy"
cd "$copy"
rm -f distlog/recording/hot/*.so
CC=gcc CFLAGS="-g -Werror -fsanitize=address,undefined -fno-sanitize-recover=all" \
    "$python" distlog/recording/hot/build.py

# Python's own allocator would hide a use after free. Python keeps memory at its exit, so the tests
# count references in place of the leak check. With CI set, a build that does not load fails them.
LD_PRELOAD=$(gcc -print-file-name=libasan.so) ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc \
    CI=true PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 "$python" -m pytest -q --noconftest -p cores \
    -p no:cacheprovider -W ignore::pytest.PytestConfigWarning --capture=sys -k "not Python" \
    "$root/tests/recording/hot"
