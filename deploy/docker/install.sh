#!/bin/sh
# install.sh FOLDER [--with-this-ray]
# Installs the wheel beside this script in an environment of its own, and changes no other package.
set -eu
dist=$(dirname "$0")
python="$1/bin/python"

python -m venv "$1"
constraints="$1/constraints.txt"
cp "$dist/constraints.txt" "$constraints"
before_7='import sys, google.protobuf as p; sys.exit(int(p.__version__.split(".")[0]) >= 7)'
if [ "${2:-}" = --with-this-ray ] && python -c "$before_7"; then
    # This Ray will load the gateway's protobuf, and older releases of Serve fail with 7.
    grep -v -E '^(proto|grpcio|google)' "$dist/constraints.txt" > "$constraints"
    printf '%s\n' 'protobuf<7' 'grpcio<1.77' >> "$constraints"
fi
"$python" -m pip install --no-cache-dir -c "$constraints" -r "$dist/requirements.txt"
"$python" -m pip install --no-cache-dir --no-deps "$dist"/serve_gateway-*.whl
cp "$dist/healthcheck.py" "$1"

ours=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
"$python" -m pip uninstall --yes pip setuptools
# socketify comes with its C sources, and with libraries for macOS and Windows.
rm -rf "$ours"/socketify/native "$ours"/socketify/libsocketify_darwin* "$ours"/socketify/*.dll

if [ "${2:-}" = --with-this-ray ]; then
    # The image's packages come after the gateway's own, and supply Ray.
    theirs=$(python -c 'import pathlib, ray; print(pathlib.Path(ray.__file__).parents[1])')
    echo "$theirs" > "$ours/ray-image.pth"
    # Fail the build, and not the pod, if the two do not fit together.
    "$python" -I -c 'import gateway.bridge.process'
fi
