# Stands in for the original repository's filters, whose programs and keys are not in the sandbox.
#
#   filter.sh clean|smudge KIND DRIVER PATH      KIND is lfs, other, or nightdesk where git alone does the work
#   filter.sh pre-push
#   filter.sh remote NAME URL                    checks a push over HTTP on its way, as a hook can be skipped
#
# Beside this file:
#
#   files/ID                   contents, by their id as a blob
#   drivers/N/WAY-ID           lines of "ID PATH": what that content becomes when it goes that way
#   unreadable                 lines of "ID PATH": stored forms, which a diff must not bring back
#   private                    blobs that must not be pushed

set -e
own=${0%/*} way=$1 kind=$2 driver=${0%/*}/drivers/$3 path=$4

# Exits if the history of the commit $1 holds what must not be pushed.
check() {
    # The author outlasts an amend, a rebase and a cherry-pick.
    {
        git rev-list --ignore-missing --author='<uncommitted@localhost>' "$1" --
        [ ! -s "$own/private" ] || git rev-list --objects --ignore-missing "$1" -- | grep -Ff "$own/private"
    } | grep . >&2 || return 0
    echo "Not pushed. The objects above are the owner's uncommitted changes, or files that need the owner's filter." >&2
    exit 1
}

if [ "$way" = pre-push ]; then
    while read -r _ commit _; do check "$commit"; done
    exit 0
elif [ "$way" = remote ]; then
    url=$(git ls-remote --get-url "$3")
    while IFS= read -r line; do
        case $line in "push :"* | "push +:"*) ;; "push "*) from=${line#push } from=${from#+}; check "${from%:*}" ;; esac
        printf '%s\n' "$line"
    done | git "remote-${url%%:*}" "$2" "$url"
    exit
fi

name_of() {
    GIT_DIR=/dev/null git hash-object --stdin
}

# Prints what the table $1 gives, for this path if it knows it, and ends the filter.
answer_from() {
    [ -e "$driver/$1" ] || return 0
    read -r answer _ <"$driver/$1"
    while read -r name where; do [ "$where" != "$path" ] || answer=$name; done <"$driver/$1"
    cat "$own/files/$answer"
    exit
}

# The name of the input without what git itself changes in a checkout.
bare_name() {
    LC_ALL=C tr -d '\r' <"$input" | LC_ALL=C sed 's/\$Id:[^$]*\$/$Id$/g' | name_of
}

input=$own/files/new-$$
trap 'rm -f "$input" "$input.stored"' EXIT
cat >"$input"
id=$(name_of <"$input")
[ "$way $kind" = "clean nightdesk" ] || answer_from "$way-$id"

if [ "$way" = smudge ]; then
    answer_from "smudge-$(bare_name)"
    if [ -e "$driver/needs-owner" ] && [ -s "$input" ]; then
        echo "Only the owner's filter can read this version of $path. It is left as stored, and will not be applied." >&2
        printf '%s %s\n' "$id" "$path" | tee -a "$own/unreadable" >>"$driver/clean-$id"
        cp "$input" "$own/files/$id"
    fi
    cat "$input"
elif [ "$kind" = nightdesk ]; then
    cp "$input" "$own/files/$id"
    table=$driver/smudge-$(bare_name)
    cut -d' ' -f2- "$table" 2>/dev/null | grep -qxF -e "$path" || printf '%s %s\n' "$id" "$path" >>"$table"
    cat "$input"
elif [ "$kind" = lfs ] && { [ ! -s "$input" ] || head -c 40 "$input" | grep -q '^version https://git-lfs'; }; then
    cat "$input"
else
    # The real filter may encrypt, so new content stays out of git, which gets only a name for it.
    if [ "$kind" = lfs ]; then
        sum=$(sha256sum <"$input" 2>/dev/null || shasum -a 256 <"$input")
        printf 'version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize %d\n' "${sum%% *}" $(($(wc -c <"$input")))
    else
        echo "This stands for $id, which only the owner's filter can store. The file itself has the content."
    fi >"$input.stored"
    stored=$(name_of <"$input.stored")
    git hash-object --stdin <"$input.stored" >>"$own/private"
    cp "$input" "$own/files/$id"
    cp "$input.stored" "$own/files/$stored"
    printf '%s %s\n' "$id" "$path" >>"$driver/smudge-$stored"
    printf '%s %s\n' "$stored" "$path" >>"$driver/clean-$id"
    cat "$input.stored"
fi
