#!/bin/sh
# `nox -s gpu` on a machine that has python3 with pip and torch, and no network. `nox -s wheels` makes .wheels/.
# Arguments go to that session, as in: sh tools/gpu_offline.sh --output /tmp/gpu.md
set -eu
cd "$(dirname "$0")/.."
if [ ! -d .wheels ]; then
  echo "There is no .wheels/ here. Run 'nox -s wheels' on a machine with a network, and bring that folder along." >&2
  exit 2
fi

packages=$(mktemp -d)
trap 'rm -rf "$packages"' EXIT
python3 -m pip install --quiet --disable-pip-version-check --no-warn-conflicts --no-cache-dir \
  --no-index --find-links .wheels --target "$packages" . nox
PYTHONPATH=$packages python3 -m nox -s gpu -- --python python3 "$@"
