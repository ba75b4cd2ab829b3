#!/usr/bin/env bash
# traj, chat, mem, llm and shellm: hands its name and arguments to the service, and prints the answer.
# It waits for a service that is restarting. A repeated request changes nothing.

control=${NIGHTDESK_CONTROL:?these commands work only in a thinker}
words=("${0##*/}" "$@")
wants_input=99

call() {
    local id round pause
    id=$(od -An -N16 -tx1 /dev/urandom) id=${id//[[:space:]]/}
    request=${control%/*}/spool/call-$id answer=$control/call-$id
    { printf '%s\0' "${#words[@]}" "${words[@]}" && if [ "$1" ]; then printf '<' && cat; fi; } >"$request" || exit 1
    for ((round = 0; ; round++)); do
        [ -p "$control/calls" ] || { echo "${words[0]}: this thinker is off" >&2 && exit 1; }
        echo "$id" 1<>"$control/calls"
        for pause in 0.02 0.02 0.03 0.05 0.08 0.1 0.2 0.25 0.25; do
            [ "$round" = 0 ] && sleep $pause || sleep 0.25
            [ -e "$answer.status" ] && read -r status <"$answer.status" && return
        done
    done
}

trap 'rm -f "$request"' EXIT
call ""
if [ "$status" = $wants_input ]; then
    rm -f "$request"
    call input
fi
[ -s "$answer.err" ] && cat "$answer.err" >&2
cat "$answer.out"
exit "$status"
