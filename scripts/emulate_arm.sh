#!/bin/bash
# Runs an arm64 Python on this checkout under qemu-user, on Debian. It needs no root, and writes only to DIRECTORY.
#
#   scripts/emulate_arm.sh DIRECTORY -m pytest tests/backends
#   QEMU_CPU=cortex-a72 scripts/emulate_arm.sh DIRECTORY -m ropewalk run MODEL Hello     # a CPU without dot products
set -euo pipefail
directory=$(realpath -m "$1")
checkout=$(realpath "$(dirname "$0")/..")

if [ ! -x "$directory/python" ]; then
    mkdir -p "$directory"/apt/{lists,archives}/partial "$directory/root"
    touch "$directory/apt/status"
    apt=(apt-get -qqy -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1
        -o Dir::State="$directory/apt" -o Dir::State::status="$directory/apt/status" -o Dir::Cache="$directory/apt")
    "${apt[@]}" update
    "${apt[@]}" install --download-only --no-install-recommends python3 libstdc++6
    for package in "$directory"/apt/archives/*.deb; do dpkg-deb -x "$package" "$directory/root"; done
    [ -e "$directory/root/lib" ] || ln -s usr/lib "$directory/root/lib"

    version=$(readlink "$directory/root/usr/bin/python3")
    python3 -m pip install -q --target "$directory/packages" --only-binary :all: --python-version "${version#python}" \
        --platform manylinux2014_aarch64 $(printf -- '--platform manylinux_2_%s_aarch64 ' {24..36}) "$checkout[test]"

    # Named as the interpreter's own path, so that the processes which it starts are emulated too.
    cat >"$directory/python" <<END
#!/bin/sh
PYTHONHOME="$directory/root/usr" exec qemu-aarch64 -L "$directory/root" -0 "$directory/python" "$directory/root/usr/bin/python3" "\$@"
END
    chmod +x "$directory/python"
fi
PYTHONPATH=$checkout/src:$directory/packages QEMU_CPU=${QEMU_CPU:-neoverse-n1} exec "$directory/python" "${@:2}"
