# A session's supervisor: starts jobs, ends them and records their exits. It outlives the daemon.
# POSIX sh, because a sandbox may hold no other interpreter.
#
#   supervisor.sh serve PREFIX CONTROL SPOOL WORKSPACE
#   supervisor.sh sweep PREFIX            ends what a lost supervisor left behind
#
# The daemon writes lines to the FIFO CONTROL/requests, and gets each TOKEN back on CONTROL/replies:
#
#   TOKEN ping
#   TOKEN run JOB DEADLINE                runs CONTROL/JOB.sh; DEADLINE is a Unix time, or 0
#   TOKEN halt JOB STATE                  answered when the job's processes are gone
#   TOKEN quit
#
# A job's runner holds the FIFO CONTROL/JOB.alive open until SPOOL/JOB.exit is written.
#
# Every process of a job carries the job's mark, PREFIX and a seven-digit counter, as its limit on file
# locks. Linux has not enforced that limit since 2.4, and it survives fork, setsid and a new environment.

prefix=$2 control=$3 spool=$4 workspace=$5
any_mark="${prefix}[0-9]\{7\}"
segment_bytes=1048576
swept=70 # the status of a supervisor that has left nothing behind

if [ -n "${BASH_VERSION-}" ] || ! ulimit -w >/dev/null 2>&1; then locks=-x; else locks=-w; fi
[ -r /proc/self/limits ] && (ulimit $locks "${prefix}9999999") 2>/dev/null || locks=

# Sets `found` to the live processes whose mark matches $1, and fails if there are none.
find_marked() {
    found=
    if [ -z "$locks" ]; then
        found=$(marked_by_ps "${1%%\[*}")
    else
        for file in $(LC_ALL=C grep -ls "^Max file locks  *$1 " /proc/[0-9]*/limits); do
            pid=${file#/proc/} pid=${pid%/limits} stat=
            read -r stat <"/proc/$pid/stat"
            # A zombie is dead unless it has threads left.
            case ${stat##*) } in Z*) [ "$(ls "/proc/$pid/task")" = "$pid" ] && continue ;; esac
            found="$found $pid"
        done
    fi
    [ -n "$found" ]
}

# Without the limit: processes that show the mark to ps, with their groups and descendants.
marked_by_ps() {
    if [ "$(uname)" = Darwin ]; then every=-AEww; else every=axeww; fi
    ps $every -o pid=,ppid=,pgid=,command= | awk -v mark="$1" '
        { parent[$1] = $2; group[$1] = $3 }
        index($0, "NIGHTDESK_MARK=" mark) { ours[$1] = 1 }
        END {
            do {
                grew = 0
                for (pid in parent)
                    if (!(pid in ours) && (parent[pid] in ours || group[pid] in ours)) grew = ours[pid] = 1
            } while (grew)
            for (pid in ours) print pid
        }'
}

# Gives marked processes about two seconds to leave, then kills until none is left.
settle() {
    for pause in 0.01 0.02 0.05 0.1 0.2 0.3 0.4 0.4 0.5; do
        find_marked "$1" || return 0
        sleep $pause || sleep 1
    done
    for pause in 0.01 0.01 0.02 0.02 0.05 0.05 0.1 0.1 0.2 0.5 1; do
        find_marked "$1" || return 0
        kill -KILL $found
        sleep $pause
    done
}

sweep() {
    find_marked "$1" || return 0
    kill -TERM $found
    settle "$1"
}

# The state is written before the sweep, and a job looks for it after taking its mark, so none slips by.
halt() {
    read -r mark <"$spool/$1.mark" || return
    case $mark in "$prefix"???????) ;; *) return ;; esac
    [ -e "$spool/$1.halted" ] || echo "$2" >"$spool/$1.halted"
    sweep "$mark"
}

become_job() {
    exec 2>&1 5>&-
    trap - INT QUIT
    if [ -n "$locks" ]; then
        ulimit $locks "$mark"
    else
        export NIGHTDESK_MARK="$mark"
        set -- /bin/sh -c '"$@"; exit' "NIGHTDESK_MARK=$mark"
    fi
    [ -e "$spool/$job.halted" ] && exit 143
    [ -d "$workspace" ] || mkdir -p "$workspace"
    cd "$workspace" || exit 126
    exec $setsid $heed_signals "$@" "$shell" "$control/$job.sh"
}

run() {
    if [ -n "$setsid" ]; then
        (become_job)
    else
        set -m
        become_job &
        wait $!
    fi
    status=$? state=exited
    if [ -e "$spool/$job.halted" ]; then
        read -r state <"$spool/$job.halted"
        settle "$mark"
    fi
    echo "$state $status" >"$spool/$job.exit"
    # A background child may keep the pipe open, so this shows the daemon that the log has caught up.
    printf '\001end of %s\002' "$job"
    echo "$state $status" >&5
}

# Copies stdin to SPOOL/JOB.OFFSET, keeping the first segment and the last two, which JOB.kept names.
# dd, unlike head, writes what it has read at once.
record() {
    previous=0 offset=0
    while true; do
        counts=$(LC_ALL=C exec dd bs=8192 count=128 2>&1 >>"$spool/$job.$offset")
        case $? in
            0)
                counts=${counts%% records in*} # leaves WHOLE+PARTIAL, perhaps after a warning
                [ $((${counts##*[!0-9+]})) -lt 128 ] && return
                ;;
            1 | 2 | 126 | 127) exec cat >/dev/null ;; # a full disk loses output, not the job
        esac
        size=$(wc -c <"$spool/$job.$offset")
        [ $((size)) -ge $segment_bytes ] || continue
        stale=$previous previous=$offset offset=$((offset + size))
        echo "$previous $offset" >"$spool/$job.next" && mv -f "$spool/$job.next" "$spool/$job.kept"
        [ "$stale" = 0 ] || rm -f "$spool/$job.$stale"
    done
}

# `live` holds PID:JOB:DEADLINE for each job whose output is still being recorded.
prune() {
    jobs >/dev/null
    set -- $live
    live=
    for entry; do kill -0 "${entry%%:*}" && live="$live $entry"; done
}

start() {
    job=$1 count=$((count + 1)) mark=$prefix$count
    echo "$mark" >"$spool/$job.mark"
    command exec 5<>"$control/$job.alive" || return
    { exec 3<&- 4>&-; run; } | { exec 3<&- 4>&- 5>&-; record; } &
    live="$live $!:$job:$2"
    exec 5>&-
}

# Stands in for an absent daemon: enforces deadlines, and fails once there is nothing left to look after.
tick() {
    [ -p "$control/requests" ] || return 1
    prune
    now=$(date +%s)
    for entry in $live; do
        job=${entry#*:} job=${job%:*} deadline=${entry##*:}
        if [ "$deadline" != 0 ] && [ "$now" -ge "$deadline" ]; then
            [ -e "$spool/$job.exit" ] || [ -e "$spool/$job.halted" ] || halt "$job" timed_out 3<&- 4>&- &
        fi
    done
    [ -n "$live" ] || find_marked "$any_mark"
}

# The ticker dies of SIGPIPE once the supervisor has gone.
start_ticker() {
    [ -p "$control/requests" ] && command exec 6>"$control/requests" || return
    { exec >&6 3<&- 4>&- 6>&-; while sleep 1 >/dev/null; echo "- tick"; do true; done; } &
    ticker=$!
    exec 6>&-
}

# If there is a Chromium, gives jobs the commands `chromium` and `screenshot` in CONTROL, and points test tools there.
offer_browser() {
    for name in chromium-headless-shell chromium chromium-browser google-chrome \
        "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome" /Applications/Chromium.app/Contents/MacOS/Chromium; do
        found=$(command -v "$name") || continue
        export NIGHTDESK_BROWSER="$found" PATH="$control:$PATH"
        export CHROME_BIN="$control/chromium" PUPPETEER_EXECUTABLE_PATH="$control/chromium"
        return
    done
}

serve() {
    # Opening a FIFO for both reading and writing never blocks.
    exec 3<>"$control/requests" 4<>"$control/replies"
    exec 3<"$control/requests"
    echo ready
    exec >/dev/null 2>&1
    shell=$(command -v bash) || shell=/bin/sh
    setsid=$(command -v setsid) && setsid=setsid || set -m
    # A shell ignores INT and QUIT in whatever it starts with &, and dash can't undo that by itself.
    heed_signals="env --default-signal=INT,QUIT"
    $heed_signals true || heed_signals=
    offer_browser
    count=1000000 live= ticker=
    while true; do
        if ! read -r token verb name detail <&3; then
            start_ticker && continue
            return
        fi
        if [ "$verb" = tick ]; then
            [ -z "$ticker" ] || tick || return
            continue
        fi
        [ -z "$ticker" ] || kill -KILL "$ticker"
        ticker=
        case $verb in
            run) prune; start "$name" "$detail" ;;
            halt) { halt "$name" "$detail"; echo "$token" >&4; } 3<&- & continue ;;
            quit) sweep "$any_mark"; echo "$token" >&4; return $swept ;;
        esac
        echo "$token" >&4
    done
}

# In a sandbox this shell is process 1: it reaps orphans while it waits, and its exit ends everything.
[ "$1" = sweep ] || (serve)
status=$?
[ $$ = 1 ] && exit
exec >/dev/null 2>&1
[ $status = $swept ] || sweep "$any_mark"
tmp=/tmp/nightdesk-$prefix # TMPDIR, where there is no sandbox
[ -h "$tmp" ] || rm -rf "$tmp" || { chmod -R u+rwx "$tmp"; rm -rf "$tmp"; }
[ "$1" = sweep ] || kill -KILL 0
