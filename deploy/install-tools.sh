#!/usr/bin/env bash
# Installs those of the named programs that are not on the PATH, for deploy/checks.mk.
set -euo pipefail
tools="$(cd "$(dirname "$0")/.." && pwd)/build/tools"

conda=() unpacked=() system=() programs=()
for program in "$@"; do
    command -v "$program" >/dev/null && continue
    programs+=("$program")
    case "$program" in
        helm) conda+=("kubernetes-helm=4") ;;
        kubectl) conda+=("kubernetes-client=1.34") ;;
        kube-*) conda+=("kubernetes-server=1.34") ;;
        sshd) conda+=(openssh) ;;
        weed) conda+=(seaweedfs) ;;
        etcd | docker-compose) conda+=("$program") ;;
        prom*) unpacked=(prometheus) ;; # installing it would start a service
        ip) system+=(iproute2) ;;
        *) system+=("$program") ;;
    esac
done

fail() {
    echo "This check needs: ${programs[*]}. $1" >&2
    exit 1
}

if ((${#conda[@]})); then
    command -v micromamba >/dev/null || fail "They come from conda-forge by micromamba, which is \
not installed. Install it (see mamba.readthedocs.io), or put the programs on the PATH."
    verb=$([ -d "$tools/conda/conda-meta" ] && echo install || echo create)
    micromamba "$verb" --yes --quiet --prefix "$tools/conda" --channel conda-forge "${conda[@]}"
fi

if ((${#unpacked[@]} + ${#system[@]})); then
    command -v apt-get >/dev/null || fail "Install them with your system's package manager."
    if ((EUID == 0)); then
        apt-get update -qq
    elif ((${#system[@]})); then
        fail "Run: sudo apt-get install ${system[*]}"
    fi
fi
if ((${#system[@]})); then
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "${system[@]}"
fi
if ((${#unpacked[@]})); then
    mkdir -p "$tools/debian" && cd "$tools/debian"
    # Since Debian 13, promtool is a package of its own.
    apt-cache show promtool 2>/dev/null | grep -q '^Filename:' && unpacked+=(promtool)
    apt-get download -qq "${unpacked[@]}"
    for package in ./*.deb; do dpkg --extract "$package" . && rm "$package"; done
fi

hash -r
for program in "${programs[@]}"; do
    command -v "$program" >/dev/null || fail "$program is still not on the PATH."
done
