#!/usr/bin/env bash
# Install, under the folder $1, whichever programs of `make test-deploy` are not on PATH.
# It needs no root and starts no service.
set -euo pipefail

prefix=$1
PATH=$PATH:$prefix/kubernetes/bin:$prefix/prometheus/bin

has() { for program; do command -v "$program" >/dev/null || return 1; done; }

if ! has helm kube-apiserver kube-controller-manager etcd; then
    if ! installer=$(command -v micromamba || command -v mamba || command -v conda); then
        echo "Put helm, kube-apiserver, kube-controller-manager and etcd on PATH, or install" \
            "micromamba, which gets them from conda-forge." >&2
        exit 1
    fi
    "$installer" create --yes --quiet --prefix "$prefix/kubernetes" \
        --override-channels --channel conda-forge kubernetes-helm kubernetes-server etcd
fi

# conda-forge's Prometheus lacks promtool.
if ! has prometheus promtool && has apt-get dpkg; then
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    cd "$scratch"
    mkdir -p lists/partial
    own=(-q -o "Dir::State::Lists=$scratch/lists" -o "Dir::Cache=$scratch" -o APT::Sandbox::User=root)
    apt-get "${own[@]}" update >/dev/null || true  # one unreachable source need not matter
    apt-get "${own[@]}" download prometheus
    apt-get "${own[@]}" download promtool 2>/dev/null || true  # apart only in newer releases
    for package in *.deb; do dpkg --extract "$package" .; done
    install -D -t "$prefix/prometheus/bin" usr/bin/prometheus usr/bin/promtool
fi
if ! has prometheus promtool; then
    echo "Put prometheus and promtool on PATH." >&2
    exit 1
fi
