#!/bin/sh
# Installs those of the named Debian packages whose programs are missing. Where it can't, it says what
# to install and carries on, since the tests that need them skip; under CI=true that is a failure.
# Debian has no Gitea or Synapse, so those come from conda-forge and PyPI, into build/programs.
set -eu

top=$(cd "$(dirname "$0")/.." && pwd)
programs=$top/build/programs

present() {
    case $1 in
    age) command -v age-keygen ;;
    bubblewrap) [ "$(uname)" != Linux ] || command -v bwrap ;; # It exists only for Linux.
    # The Docker tests start an engine of their own, which only root can, and only on Linux.
    docker.io) [ "$(uname)$(id -u)" != Linux0 ] || command -v dockerd ;;
    debootstrap) [ "$(uname)$(id -u)" != Linux0 ] || command -v debootstrap ;;
    podman) [ "$(uname)$(id -u)" != Linux0 ] || command -v podman ;;
    uidmap) [ "$(uname)$(id -u)" != Linux0 ] || command -v newuidmap ;;
    dovecot-imapd) ls /usr/lib/dovecot/imap || ls /usr/libexec/dovecot/imap ;;
    dovecot-submissiond) ls /usr/lib/dovecot/submission || ls /usr/libexec/dovecot/submission ;;
    gitea) command -v gitea || ls "$programs/gitea/bin/gitea" ;;
    haproxy | pgbouncer) command -v "$1" || ls "/usr/sbin/$1" ;;
    iproute2) [ "$(uname)" != Linux ] || command -v ip ;;
    openssh-server) command -v ssh && { command -v sshd || ls /usr/sbin/sshd; } ;;
    postgresql) command -v initdb || ls /usr/lib/postgresql/*/bin/initdb ;;
    procps) command -v pgrep ;;
    prometheus) command -v prometheus && command -v promtool ;;
    prometheus-alertmanager) command -v prometheus-alertmanager || command -v alertmanager ;;
    squid) command -v squid || ls /usr/sbin/squid ;;
    synapse) ls "$programs/synapse/installed" ;;
    python3-venv) python3 -c 'import ensurepip' ;;
    *) command -v "$1" ;;
    esac >/dev/null 2>&1
}

as_root() {
    if [ "$(id -u)" = 0 ]; then
        "$@"
    elif [ -t 0 ]; then
        sudo "$@"
    else
        sudo -n "$@" # Nobody is there to type a password.
    fi
}

install_packages() {
    command -v apt-get >/dev/null || return 1
    [ "$(id -u)" = 0 ] || command -v sudo >/dev/null || return 1
    echo "Installing with apt: $*"
    as_root sh "$(dirname "$0")/apt-install.sh" "$@"
}

install_from_conda() {
    command -v micromamba >/dev/null && micromamba create -qy -p "$programs/$1" --override-channels -c conda-forge "$1"
}

# It gets an environment of its own, so that its dependencies have no say in ours.
install_synapse() {
    echo "Installing Synapse into build/programs."
    into=$programs/synapse wanted=matrix-synapse==1.163.2
    if command -v uv >/dev/null; then
        rm -rf "$into" && uv venv --quiet --python "$top/.venv/bin/python" "$into" &&
            uv pip install --quiet --compile-bytecode --python "$into/bin/python" "$wanted"
    else
        "$top/.venv/bin/python" -m venv --clear "$into" && "$into/bin/python" -m pip install --quiet "$wanted"
    fi && touch "$into/installed"
}

for package; do
    shift
    if present "$package"; then
        continue
    elif [ "$package" = synapse ]; then
        if ! install_synapse; then
            echo "Could not install: $package. The tests that need it will skip." >&2
            [ "${CI:-}" != true ]
        fi
    elif [ "$package" != gitea ]; then
        set -- "$@" "$package"
    elif ! install_from_conda "$package"; then
        echo "Could not install: $package. Put it, or micromamba, on PATH to run the tests that need it." >&2
        [ "${CI:-}" != true ]
    fi
done

if [ $# -gt 0 ] && ! install_packages "$@"; then
    echo "Could not install: $*. Install with your package manager to run the tests that need it." >&2
    [ "${CI:-}" != true ]
fi
