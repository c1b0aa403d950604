#!/usr/bin/env bash
# Installs the committed tree from a wheel, from a git URL and without a compiler, into fresh environments
# without TensorFlow or torch, and with each migrates a CenterNet checkpoint and ports a Keras file.
#   tools/check_install.sh [CHECKPOINT_FOLDER [KERAS_FILE]] PYTHON=python3.10 chooses the interpreter
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
checkpoint=$(cd "${1:-$root/../shared/centernet/odapi}" && pwd)
model=$(realpath "${2:-$root/../shared/corpus/keras_h5/mini_xception}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

git clone --quiet "$root" clone
"${PYTHON:-python3}" -m pip wheel --quiet --no-deps --wheel-dir dist ./clone
for package in dist/*.whl "git+file://$root" ./clone; do
    if [ "$package" = ./clone ]; then # as on a machine without a C compiler
        git -C clone clean --quiet -dfx
        export CC=false
    fi
    rm -rf env run
    "${PYTHON:-python3}" -m venv env
    env/bin/pip install --quiet "$package"
    if env/bin/pip list | grep -Eiq '^(torch|tensorflow)'; then
        echo "The base install pulled in a framework." >&2
        exit 1
    fi
    [ "$package" = ./clone ] || env/bin/python -c 'import tf2torch.plan._kernels'
    test -s "$(echo env/lib/*/site-packages)/tf2torch/verification/report/page.js"
    cp -r "$checkpoint" run && chmod -R u+w run
    (cd run && ../env/bin/tf2torch migrate --mapping centernet.yaml && test -s centernet.safetensors)
    env/bin/tf2torch port "$model" -o run/net
    test -s run/net/model.py -a -s run/net/model.safetensors
    echo "OK: $package"
done
