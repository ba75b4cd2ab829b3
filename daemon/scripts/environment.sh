# Prepares a project's environment, and starts its services. All of it runs in a sandbox.

staged=.nightdesk-staged # in the workspace and in the home: a copy that is not in place yet
notes=.nightdesk-setup   # in the home: what the setup did

# pack_checkout: leaves a clean clone, in which git ignores what the setup added. Prints the files that it took back.
pack_checkout() {
    git diff --name-only HEAD 2>/dev/null | head -n 10
    git reset -q --hard && mkdir -p .git/info || exit
    added=$(git -c core.quotePath=false ls-files --others --exclude-standard --directory | head -n 5000)
    [ -z "$added" ] || printf '%s\n' "$added" | LC_ALL=C sed 's/[][*?\\ ]/\\&/g; s|^|/|' >>.git/info/exclude
    git rev-parse HEAD >.git/nightdesk-prepared
}

# pack_workspace BASE FILES: leaves only what the setup added, since each session has its own copy of the rest.
pack_workspace() {
    mkdir -p "$HOME/$notes" || exit
    (
        export GIT_DIR="$1" GIT_WORK_TREE="$PWD" GIT_INDEX_FILE="$HOME/$notes/index" GIT_CONFIG_NOSYSTEM=1
        read -r tree <"$1/tree" && HOME=/nonexistent && git read-tree "$tree" && git diff --binary
    ) >"$HOME/$notes/changes" 2>/dev/null
    for about in "$1"/repositories/*; do
        [ -e "$about" ] && IFS= read -r folder <"$about/folder" || continue
        for entry in "./$folder.git"/*; do
            case ${entry##*/} in hooks | modules) ;; *) rm -rf "$entry" || exit ;; esac
        done
    done
    xargs -0 rm -f -- <"$2" 2>/dev/null
    { xargs -0 dirname -z -- <"$2" | sort -zru | xargs -0 rmdir -p --; } 2>/dev/null
    return 0
}

# pack_home MADE: keeps the list of the files that the setup added, and drops downloads that have been unpacked.
pack_home() {
    mkdir -p "$HOME/$notes" || exit
    [ ! -e "$1" ] || cp "$1" "$HOME/$notes/made" || exit
    rm -rf "$HOME/.cache/pip" "$HOME/.npm/_cacache" "$HOME/.npm/_logs"
}

# copy FROM TO
copy() {
    unstage "$2"
    cp -a --reflink=auto "$1" "$2/$staged" 2>/dev/null && return
    unstage "$2"
    cp -a "$1" "$2/$staged" # some have no --reflink, and this tells what went wrong
}

unstage() {
    rm -rf "${1:?}/$staged" 2>/dev/null || { chmod -R u+rwX "$1/$staged" && rm -rf "${1:?}/$staged"; }
}

# stage FROM_WORKSPACE FROM_HOME WORKSPACE HOME: copies both, or neither.
stage() {
    copy "$1" "$3" &
    copy "$2" "$4"
    status=$?
    wait $! && [ $status = 0 ] && return
    unstage "$3"
    unstage "$4"
    exit 1
}

# merge FROM TO [SUFFIX]: moves what TO lacks. With a SUFFIX it replaces other files too, and keeps them under that.
merge() {
    for entry in "$1"/* "$1"/.[!.]* "$1"/..?*; do
        target=$2/${entry##*/}
        if [ ! -e "$entry" ] && [ ! -h "$entry" ]; then
            continue
        elif [ ! -e "$target" ] && [ ! -h "$target" ]; then
            mv "$entry" "$target" || exit
        elif [ -h "$entry" ] || [ -h "$target" ]; then
            continue
        elif [ -d "$entry" ] && [ -d "$target" ]; then
            [ -w "$target" ] || chmod u+w "$target" "$entry" # Go's folders are read-only
            merge "$entry" "$target" "$3"
        elif [ -n "$3" ] && [ -f "$entry" ] && [ -f "$target" ] && ! cmp -s "$entry" "$target"; then
            mv "$target" "$target$3" && mv "$entry" "$target" || exit
        fi
    done
}

# place MADE CHANGED: puts the staged copy in place. Run it in the workspace.
place() {
    trap 'unstage .; unstage "$HOME"' EXIT
    xargs -0 touch -c -- <"$2" 2>/dev/null # or a build could take what the setup built from them for up to date
    done_by_setup=$HOME/$staged/$notes
    for data in "$HOME"/.services/*; do rm -rf "$HOME/$staged/.services/${data##*/}"; done # those are in use
    [ ! -e "$done_by_setup/made" ] || cat "$done_by_setup/made" >>"$1"
    merge "./$staged" .
    patch=$done_by_setup/changes
    if [ -s "$patch" ] && ! GIT_DIR=/dev/null git apply --whitespace=nowarn "$patch" 2>/dev/null; then
        echo "What it changed in the project's own files no longer fits them, and was left out."
    fi
    rm -rf "$done_by_setup"
    merge "$HOME/$staged" "$HOME" .before-setup
}

# Debian and Red Hat keep PostgreSQL's server off the PATH.
run_postgres() {
    for folder in $(ls -dv /usr/pgsql-*/bin /usr/lib/postgresql/*/bin 2>/dev/null); do newest=$folder; done
    command -v initdb >/dev/null || PATH=${newest:+$newest:}$PATH
    command -v initdb >/dev/null || { echo "PostgreSQL's server is not installed here: there is no initdb."; exit 127; }
    if [ ! -d data ]; then
        rm -rf draft
        initdb -D draft -U postgres -A trust -E UTF8 --no-sync >/dev/null && mv draft data || exit
    fi
    rm -f data/postmaster.pid "/tmp/.s.PGSQL.$PORT.lock" # an earlier sandbox's
    chmod 700 data
    exec "$(dirname "$(command -v initdb)")/postgres" -D data -p "$PORT" -h localhost -k /tmp -F
}

run_redis() {
    program=$(command -v redis-server || command -v valkey-server) || {
        echo "Redis is not installed here: there is no redis-server or valkey-server."
        exit 127
    }
    exec "$program" --port "$PORT" --bind 127.0.0.1 -::1 --dir .
}

# is_ready NAME PORT COMMAND. The two that are built in listen before they have loaded their data.
is_ready() {
    grep -qs ":$(printf %04X "$2") [0:]* 0A " /proc/net/tcp /proc/net/tcp6 || return
    case $3:$1 in
        :postgres) grep -qs '^ready' "$HOME/.services/$1/data/postmaster.pid" ;;
        :redis) grep -qsi 'ready to accept' "$HOME/.services/$1.log" ;;
    esac
}

# service NAME PORT COMMAND SECONDS: starts it and waits until it is ready, or prints why it is not.
service() {
    log=$HOME/.services/$1.log
    mkdir -p "$HOME/.services/$1" && cd "$HOME/.services/$1" && : >"$log" || exit
    (
        export PORT="$2"
        if [ -n "$3" ]; then exec "${BASH:-/bin/sh}" -c "$3"; else "run_$1"; fi
    ) >>"$log" 2>&1 </dev/null &
    pid=$! give_up=$(($(date +%s) + $4))
    until is_ready "$@"; do
        if [ -n "$pid" ] && ! kill -0 "$pid" 2>/dev/null; then
            wait "$pid" || { echo "It exited with code $?."; tail -n 8 "$log"; exit 1; }
            pid= # it may have gone into the background
        fi
        [ "$(date +%s)" -lt "$give_up" ] || { echo "It was not listening after $4 seconds."; tail -n 8 "$log"; exit 1; }
        sleep 0.05 || sleep 1
    done
}
