# File operations. They run as jobs, so a path or symlink reaches only what a command could.
# Each prints the cause of a failure and exits non-zero.

fail() {
    printf '%s\n' "$1"
    exit 1
}

# Sets `file` to a form of the path $1 that no program takes for an option.
locate() {
    case $1 in
        /*) file=$1 ;;
        "~/"*) file=$HOME/${1#"~/"} ;;
        *) file=./$1 ;;
    esac
    [ -d "$file" ] && fail "$1 is a folder, not a file."
    [ -e "$file" ] && [ ! -f "$file" ] && fail "$1 is not a regular file."
}

# copy_out TARGET PATH FIRST_LINE MAX_BYTES
copy_out() {
    locate "$2"
    [ -e "$file" ] || fail "$2 does not exist."
    [ -r "$file" ] || fail "$2 can't be read: permission denied."
    if [ "$3" = 1 ]; then
        head -c "$4" "$file" >"$1"
    else
        LC_ALL=C tail -n "+$3" "$file" | head -c "$4" >"$1"
    fi
}

# copy_out_if_any TARGET PATH MAX_BYTES
copy_out_if_any() {
    locate "$2"
    if [ -e "$file" ]; then copy_out "$1" "$2" 1 "$3"; else : >"$1"; fi
}

# read_out TARGET PATH FIRST_LINE PAGE_BYTES MAX_BYTES. Only the daemon can count the lines of UTF-16 and UTF-32.
read_out() {
    locate "$2"
    case $(od -An -tx1 -N4 "$file" 2>/dev/null | tr -d ' ') in
        fffe* | feff* | 0000feff) copy_out "$1" "$2" 1 "$5" && echo wide ;;
        *) copy_out "$1" "$2" "$3" "$4" ;;
    esac
}

# search TARGET PATH NAMES PATTERN MAX_BYTES HIDDEN...: lists files, or their lines that match. It follows no link
# below PATH. The sed of macOS repeats nothing more than 255 times.
search() {
    case $2 in
        /*) top=$2 ;;
        "~/"*) top=$HOME/${2#"~/"} ;;
        *) top=./$2 ;;
    esac
    [ -e "$top" ] || fail "$2 does not exist."
    cause=$(grep -E -e "$4" </dev/null 2>&1) || [ $? = 1 ] || fail "The pattern can't be used: $cause"
    target=$1 names=$3 pattern=$4 most=$5
    shift 5
    for hidden; do
        shift
        [ ! -e "$hidden" ] || set -- "$@" -samefile "$hidden" -prune -o
    done
    set -- "$@" -type f -name "$names"
    if [ -n "$pattern" ]; then set -- "$@" -exec grep -HnIE -e "$pattern" {} +; else set -- "$@" -print; fi
    find -H "$top" ! -name "${top##*/}" \( -name .git -o -name node_modules -o -name .venv -o -name __pycache__ \) \
        -prune -o "$@" 2>/dev/null | LC_ALL=C sed -E 's/^(.{200}.{200}).+/\1[cut short]/' |
        head -c "$most" >"$target"
}

# copy_in SOURCE PATH EXPECTED NOTE. Writing in place keeps the file's mode and links.
copy_in() {
    locate "$2"
    case $file in */) fail "$2 names a folder, not a file." ;; esac
    if [ -n "$3" ] && command -v cmp >/dev/null; then
        cmp -s "$3" "$file" || fail "$2 changed during the edit and was left alone. Try again."
    fi
    [ -d "${file%/*}/" ] || mkdir -p "${file%/*}" || exit
    # The file first grows to its new size, so that a full disk shows before anything is overwritten.
    size=
    [ ! -e "$file" ] || size=$(wc -c <"$file") || fail "$2 can't be read, and was left alone."
    size=${size##* }
    if ! cause=$(tail -c "+$((${size:-0} + 1))" "$1" 2>&1 >>"$file"); then
        if [ -n "$size" ]; then dd if=/dev/null of="$file" bs=1 seek="$size" 2>/dev/null; else rm -f "$file"; fi
        fail "$2 can't be written. $cause"
    fi
    [ "${size:-0}" = 0 ] || cause=$(cat "$1" 2>&1 >"$file") || fail "$2 can't be written. $cause"
    printf 'Wrote %s.%s\n' "$2" "$4"
}

# as_copied PATCH BASE: takes back what setup did to the files of the patch, which may hold those same changes.
as_copied() (
    export GIT_LITERAL_PATHSPECS=1 GIT_CONFIG_NOSYSTEM=1 HOME=/nonexistent
    read -r tree <"$2/tree" || return
    GIT_DIR=/dev/null git apply --numstat -z "$1" | tr '\0' '\n' | cut -f3- | while IFS= read -r path; do
        if git --git-dir="$2" cat-file -e "$tree:$path"; then
            [ -h "./$path" ] || git --git-dir="$2" cat-file blob "$tree:$path" >"./$path"
        else
            rm -f "./$path"
        fi
    done
)

# Takes each checkout back to the commit that the patch $1 was made from.
rewind() {
    LC_ALL=C sed -n '/^diff --git /q; s/^Changes since \([0-9a-f]*\) in /\1 /p' "$1" | while read -r commit folder; do
        [ "$(git -C "$folder" rev-parse HEAD)" != "$commit" ] || continue
        git -C "$folder" cat-file -e "$commit" || git -C "$folder" fetch -q origin "$commit" || continue
        git -C "$folder" reset -q --hard "$commit" && git -C "$folder" update-ref refs/nightdesk/restored HEAD
        git -C "$folder" submodule -q update --recursive
    done
}

# restore PATCH BASE SCRIPT. The script, if any, checks out again what the workspace held.
restore() {
    echo "This session's workspace had been cleaned up, so it is a fresh copy." \
        "Commits and packages that you added are gone, and so is any checkout outside it."
    if [ -n "$3" ]; then
        said=$(/bin/sh -c "$3" 2>&1) || {
            cp "$1" "$HOME/saved.patch"
            fail "Its repository could not be checked out again, so your changes are in ~/saved.patch. $said"
        }
        rewind "$1" >/dev/null 2>&1
        set -- "$1" ""
    fi
    grep -q '^diff --git ' "$1" || return 0
    GIT_DIR=/dev/null git apply --check --whitespace=nowarn "$1" 2>/dev/null || [ -z "$2" ] || as_copied "$1" "$2" 2>/dev/null
    # The patch holds the files' own bytes, so git must see no repository, whose filters would convert them.
    GIT_DIR=/dev/null git apply --whitespace=nowarn "$1" && echo "Your changes to its files have been put back." && return
    cp "$1" "$HOME/saved.patch"
    fail "Your changes no longer fit it. They are in ~/saved.patch."
}

# open_store GIT_DIR EXCLUDES: a repository of our own, so that nothing a job does to .git matters.
open_store() {
    command -v git >/dev/null || fail "Tracking a workspace's changes needs git. Install it."
    export HOME=/nonexistent XDG_CONFIG_HOME= GIT_CONFIG_NOSYSTEM=1 LC_ALL=C
    git init -q --bare --template= "$1" && mkdir -p "$1/info" || exit
    export GIT_DIR="$1" GIT_WORK_TREE="$PWD"
    printf '%s\n' "$2" >"$1/info/exclude"
    echo '* -text -ident -filter -working-tree-encoding !diff' >"$1/info/attributes"
}

# Prints the id of a tree that holds the index's files and every other file that is not ignored.
snapshot() {
    # git passes over a nested repository unless the index has a path inside it. `add` drops these again.
    empty=$(git hash-object --stdin </dev/null)
    for _depth in 1 2 3 4 5 6 7 8; do
        nested=$(git ls-files -z --others --exclude-standard | tr '\0' '\n' | grep '/$') || break
        printf '%s\n' "$nested" | while IFS= read -r folder; do
            printf '100644 %s\t%s.nightdesk-absent\0' "$empty" "$folder"
        done | git update-index -z --replace --index-info
    done
    git add --all . >&2 && git write-tree
}

# record_base GIT_DIR EXCLUDES, with the paths to keep even if ignored on stdin.
record_base() {
    open_store "$1" "$2"
    git update-index --add -z --stdin && snapshot >"$1/tree"
}

# Runs git on the copy's own repository at $folder.
in_copy() (
    unset GIT_OBJECT_DIRECTORY
    git --git-dir="./$folder.git" "$@" 2>/dev/null
)

# leave_out CAUSE: prints $path, and notes it for the owner.
leave_out() {
    printf '%s\n' "$path"
    printf 'Left out %s: %s\n' "$path" "$1" >>"$scratch/notes"
}

# stage FILE: makes it the content of $path in the index.
stage() {
    mode=$(git ls-files --stage -- "$path")
    git update-index --cacheinfo "${mode%% *}" "$(git hash-object -w "$1")" "$path"
}

lines_apart() {
    git diff --no-index --text -U0 -- "$1" "$2" | grep -ac '^[-+]'
}

# Stages the readable form of each file that git has left in its stored form. Prints the paths of those that have none.
unreadable() {
    own=./$folder.git/nightdesk
    [ -d "$own/drivers" ] || return 0
    read -r start <"$notes/start"
    git diff-index --cached -z --no-renames "$first" -- "./$folder" | tr '\0' '\n' |
        while read -r _ _ _ id change && IFS= read -r path; do
            if [ "$change" = D ]; then
                # Without the filter, nothing tells whether the file holds uncommitted changes.
                cut -d' ' -f2- "$own/unreadable" | grep -qxF -e "${path#"$folder"}" || continue
                in_copy merge-base --is-ancestor "$start" HEAD
                [ $? != 1 ] || in_copy cat-file -e "HEAD:${path#"$folder"}" ||
                    leave_out "it is under a filter, and missing on the branch that the Worker went to."
            elif grep -qs "^$id" "$own/unreadable" "$own/private"; then
                if [ "$change" = A ] && readable=$(cat "$own"/drivers/*/"smudge-$id"); then
                    stage "$own/files/${readable%% *}" # it was moved from under its filter
                else
                    leave_out "the Worker has a version of it that only your git filter can read."
                fi
            fi
        done 2>/dev/null
}

# The owner's uncommitted changes are a commit in the copy, which a change of branch leaves behind and a revert
# undoes. Merges them into the index, and prints the paths that are to stay as the owner has them.
left_behind() {
    read -r commit || return 0
    since=$(in_copy log --format='%ae %s' HEAD --not "$commit^@") || return 0
    case $since in
        *' Revert "Uncommitted changes that'*) ;;
        *uncommitted@localhost*) return 0 ;; # an amended or rebased commit keeps its author
    esac
    while IFS= read -r path; do
        was=$notes/committed/$path path=$folder$path owners=$scratch/owners
        if git diff-index --cached --quiet "$first" -- "$path"; then
            continue
        elif { [ ! -e "$was" ] && [ ! -e "./$path" ]; } || cmp -s "$was" "./$path"; then
            printf '%s\n' "$path"
        elif git cat-file blob "$first:$path" >"$owners"; then
            [ -e "$was" ] || was=/dev/null
            if [ ! -h "./$path" ] && git merge-file -q -p "./$path" "$was" "$owners" >"$scratch/merged"; then
                stage "$scratch/merged"
            # After `git reset HEAD~` the owner's lines are still there, and the Worker may change them itself.
            elif printf %s "$since" | grep -qv '^nightdesk@localhost ' ||
                [ "$(lines_apart "$owners" "./$path")" -ge "$(lines_apart "$was" "./$path")" ]; then
                leave_out "the Worker's version lacks your uncommitted changes, and conflicts with them."
            fi
        fi 2>/dev/null
    done
}

# without_gits_changes BASE: takes out of the index what git did to the files, as opposed to the Worker.
without_gits_changes() (
    export GIT_LITERAL_PATHSPECS=1
    read -r first <"$1/tree"
    for notes in "$1"/repositories/*; do
        [ -e "$notes" ] && IFS= read -r folder <"$notes/folder" && ! is_in_checkout "./$folder" || continue
        [ ! -e "$notes/uncommitted" ] || left_behind <"$notes/uncommitted"
        unreadable
    done | tr '\n' '\0' >"$scratch/undone"
    [ ! -s "$scratch/undone" ] || git reset -q "$first" --pathspec-file-nul --pathspec-from-file="$scratch/undone"
)

# A checkout in the workspace is compared with the forge's commit that it builds on, and not with the first copy. Its own
# git names the files that differ, and only those are read. In our trees it has only these files.

# Runs git in the checkout at $folder. LFS may not go to the network.
in_checkout() (
    unset GIT_DIR GIT_WORK_TREE GIT_OBJECT_DIRECTORY
    git -C "$folder" -c lfs.url=file:///nonexistent -c lfs.skipDownloadErrors=true "$@"
)

# list_checkouts CLAIMS
list_checkouts() {
    [ ! -e "$1" ] || while read -r _ folder; do
        [ ! -e "$folder.git" ] || ! in_checkout config nightdesk.branch >/dev/null || printf '%s\n' "$folder"
    done <"$1"
}

is_in_checkout() {
    while IFS= read -r top; do case $1 in "$top"*) return 0 ;; esac; done <"$scratch/checkouts"
    return 1
}

# Prints the latest commit in the checkout's history that is not the session's own.
built_on() {
    own=origin/$(in_checkout config nightdesk.branch)
    edges=$(in_checkout rev-list --boundary HEAD --not --exclude="$own" --remotes=origin --glob='refs/nightdesk/*') || return
    [ -n "$edges" ] || { in_checkout rev-parse HEAD; return; }
    in_checkout merge-base --independent $(printf '%s\n' "$edges" | sed -n 's/^-//p') | head -n 1 | grep .
}

# Puts $folder before each of the paths on stdin, which are ended by NUL.
from_top() {
    tr '\n\0' '\0\n' | folder=${folder#./} LC_ALL=C awk '{ print ENVIRON["folder"] $0 }' | tr '\n\0' '\0\n'
}

# differing FOLDER COMMIT: notes the files that differ from the commit, and writes out what they were, at any depth.
differing() (
    folder=$1 then=$(mktemp "$scratch/then.XXXXXX") && rm "$then" || exit
    GIT_INDEX_FILE=$then in_checkout read-tree "$2" &&
        in_checkout diff --name-only -z --no-renames --ignore-submodules --diff-filter=a "$2" -- >"$then.were" &&
        in_checkout diff --name-only -z --no-renames --ignore-submodules --diff-filter=A "$2" -- >"$then.new" &&
        in_checkout ls-files -z --others --exclude-standard -X "$scratch/litter" >>"$then.new" &&
        GIT_INDEX_FILE=$then in_checkout checkout-index -f -z --stdin --prefix="$scratch/were/${folder#./}" <"$then.were" ||
        exit
    from_top <"$then.were" >>"$scratch/were.paths"
    cat "$then.were" "$then.new" | from_top >>"$scratch/paths"
    {
        GIT_INDEX_FILE=$then in_checkout ls-files -z --stage | tr '\0' '\n' | sed -n 's/^160000 \([0-9a-f]*\) 0./\1 /p'
        tr '\0' '\n' <"$then.new" | sed -n "s|^\(.*\)/$|$(git mktree </dev/null) \1|p"
    } | while read -r commit path; do
        [ -e "$folder$path/.git" ] && ! grep -qxF -e "$folder$path/" "$scratch/checkouts" || continue
        differing "$folder$path/" "$commit" </dev/null || exit
    done
)

# Takes the checkouts out of the index, and keeps `snapshot` from reading them.
set_checkouts_aside() {
    cp "$scratch/info/exclude" "$scratch/litter"
    while IFS= read -r folder; do
        git --literal-pathspecs rm -rqf --cached --ignore-unmatch -- "$folder" || return
        printf '%s\n' "${folder#.}" | LC_ALL=C sed 's/[][*?\\ ]/\\&/g' >>"$scratch/info/exclude"
    done <"$scratch/checkouts"
}

# add_checkouts APPLIED: adds what differs in the checkouts to the index and to the tree `old`, and sets `new`.
# A state is then a tree of both, since it can't be told from `new` alone which files had changed.
add_checkouts() {
    mkdir "$scratch/were" && : >"$scratch/paths" && : >"$scratch/were.paths" || return
    while IFS= read -r folder; do
        commit=$(built_on) && differing "$folder" "$commit" </dev/null || return
        printf 'Changes since %s in %s\n' "$commit" "$folder" >>"$scratch/heading"
    done <"$scratch/checkouts"
    [ -z "$1" ] || git diff-tree -r -z --name-only --no-renames "$1:nightdesk-before" "$1:nightdesk-after" >>"$scratch/paths"
    xargs -0 sh -c 'for path; do [ ! -f "./$path" ] && [ ! -h "./$path" ] || printf "%s\0" "$path"; done' sh \
        <"$scratch/paths" | git update-index --add --replace -z --stdin && new=$(git write-tree) && git read-tree "$old" &&
        (cd "$scratch/were" && GIT_WORK_TREE=$PWD git update-index --add --replace -z --stdin <"$scratch/were.paths") &&
        state=$(printf '040000 tree %s\tnightdesk-%s\n' "$new" after "$(git write-tree)" before | git mktree) || return
    [ -z "$1" ] || git diff-tree -r --no-renames "$1:nightdesk-before" "$1:nightdesk-after" |
        sed 's/^:[0-7]* \([0-7]*\) [0-9a-f]* \([0-9a-f]*\) [A-Z]/\1 \2/' | git update-index --replace --index-info
    old=$(git write-tree)
}

# note_outside REPOS: notes each checkout in that folder which has work that the forge lacks. No patch holds it.
note_outside() {
    find "$1" -type d -exec test -e {}/.git \; -prune -print 2>/dev/null | while IFS= read -r folder; do
        work=$(
            in_checkout status --porcelain --untracked-files=no &&
                in_checkout ls-files --others --exclude-standard -X "$scratch/info/exclude" &&
                in_checkout rev-list -1 --ignore-missing HEAD --branches --not --remotes
        ) && [ -z "$work" ] && continue
        path="~/repos${folder#"$1"}"
        leave_out "it is outside the workspace, and has work that was not pushed."
    done >/dev/null 2>&1
}

# changes TARGET OBJECTS BASE EXCLUDES MAX_BYTES SINCE: writes the patch, and prints what it leaves out and the tree.
changes() {
    scratch=$1.git claims=$HOME/.nightdesk/checkouts repos=$HOME/repos applied=
    trap 'rm -rf "$scratch"' EXIT
    open_store "$scratch" "$4"
    note_outside "$repos"
    mkdir -p "$2" && export GIT_OBJECT_DIRECTORY="$2"
    if [ -e "$3/tree" ]; then
        mkdir -p "$2/info" && printf '%s\n' "$3/objects" >"$2/info/alternates"
        read -r old <"$3/tree"
    else
        old=$(git mktree </dev/null)
    fi
    if [ -n "$6" ] && git cat-file -e "$6:nightdesk-before" 2>/dev/null; then applied=$6; else old=${6:-$old}; fi
    git read-tree "$old" 2>/dev/null || fail "$old is not a known state of this workspace."
    list_checkouts "$claims" >"$scratch/checkouts"
    [ ! -s "$scratch/checkouts" ] || { set_checkouts_aside && old=$(git write-tree); } || exit
    git update-index -q --refresh >/dev/null # or `add` would store every unchanged file again
    is_in_checkout ./ || new=$(snapshot) || exit
    if [ -d "$3/repositories" ]; then
        without_gits_changes "$3" >&2 && new=$(git write-tree) || exit
    fi
    state=$new
    : >"$scratch/heading"
    [ ! -s "$scratch/checkouts" ] || add_checkouts "$applied" || fail "git could not tell what has changed in a checkout."
    { cat "$scratch/heading"; git diff-tree -p --binary --no-renames "$old" "$new" || true >"$scratch/failed"; } |
        head -c "$5" >"$1" || exit
    [ -e "$scratch/failed" ] && [ $(($(wc -c <"$1"))) -lt "$5" ] && exit 1
    [ ! -e "$scratch/notes" ] || sed '31{s/.*/Left out more files./;q;}' "$scratch/notes"
    echo "$state"
}

# list_files GIT_DIR EXCLUDES: every file that is not ignored.
list_files() (
    trap 'rm -rf "$1"' EXIT
    open_store "$1" "$2"
    git -c core.quotePath=false ls-files --others --exclude-standard
)

# set_up MADE EXCLUDES COMMAND: runs the command, and writes to MADE a pattern for each file that it added.
set_up() {
    list_files "$1.git" "$2" >"$1.before" 2>/dev/null
    listed=$?
    "${BASH:-/bin/sh}" -c "$3"
    status=$?
    # git tries every pattern on every file, so their number is bounded.
    [ $listed = 0 ] && list_files "$1.git" "$2" | LC_ALL=C grep -avxFf "$1.before" | head -n 5000 |
        LC_ALL=C sed 's/[][*?\\ ]/\\&/g; s|^|/|' >"$1"
    rm -f "$1.before"
    exit $status
}
