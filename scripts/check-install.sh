#!/usr/bin/env bash
# Install the committed tree two ways, each into a new environment outside the checkout, and have
# each serve a request. It shows that the C source and the stubs ship in the package.
set -euo pipefail

repo=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
python=${PYTHON:-python3}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

check() {
    local name=$1 source=$2
    echo "== $name"
    "$python" -m venv "$name"
    "$name/bin/pip" install --quiet -c "$repo/constraints.txt" "$source"
    # An empty cache, so that the kernels are compiled from the installed source.
    HF_HOME=${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface} XDG_CACHE_HOME="$scratch/$name/cache" \
        "$name/bin/python" -I "$repo/scripts/serve_one_request.py"
    rm -rf "$name"
}

git clone --quiet "$repo" clone
"$python" -m pip wheel --quiet --no-deps --wheel-dir wheels ./clone
check wheel wheels/kvrelay-*.whl
check git "git+file://$repo"
echo "Both installations served a request."
