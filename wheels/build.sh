#!/usr/bin/env bash
# Builds the sdist, and from it a wheel for this Linux machine with OpenMP bundled. No Docker.
# Usage: wheels/build.sh [FOLDER]   (default: wheelhouse)
set -euo pipefail
project=$(realpath "$(dirname "$0")/..")
out=${1:-$project/wheelhouse}

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
python3 -m venv "$work/tools"
PATH=$work/tools/bin:$PATH
pip install -q auditwheel build patchelf

python -m build --outdir "$work/dist" "$project"
auditwheel repair --strip --wheel-dir "$out" "$work"/dist/*.whl
cp "$work"/dist/*.tar.gz "$out"
