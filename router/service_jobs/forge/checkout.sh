# What `checkout` runs in the sandbox. It is given `repository` and `url`, and starts in the workspace.
#
# A `place` is ./ or ./FOLDER/ for a checkout in the workspace, and otherwise ~. Either way ~/repos/REPOSITORY names it.

link=$HOME/repos/$repository
claims=$HOME/.nightdesk/checkouts # lines of "REPOSITORY PLACE", for those in the workspace
# Left to itself, git maps whole packs into memory, and loads files of up to 512 MB.
frugal="'core.packedGitWindowSize=4m' 'core.packedGitLimit=48m' 'core.bigFileThreshold=16m'"
# A setup may have pointed git at hooks among the project's files, which in a pull request are its author's.
export GIT_CONFIG_PARAMETERS="$frugal 'core.hooksPath=/dev/null'${GIT_CONFIG_PARAMETERS:+ $GIT_CONFIG_PARAMETERS}"

is_claimed() {
    cut -d' ' -f2- "$claims" 2>/dev/null | grep -qxF -e "$1"
}

claim() {
    mkdir -p "${claims%/*}"
    is_claimed "$place" || printf '%s %s\n' "$repository" "$place" >>"$claims"
}

# Prints the place where the workspace has a copy of the owner's own clone of this repository, if it has.
owners_copy() {
    wanted=/$(printf %s "$repository" | tr '[:upper:]' '[:lower:]')
    for found in ./.git ./*/.git ./*/*/.git; do
        git config -f "$found/config" --get-all nightdesk.original 2>/dev/null | while IFS= read -r path; do
            case $path in *"$wanted") is_claimed "${found%.git}" || printf '%s\n' "${found%.git}" ;; esac
        done
    done | head -n 1
}

# Prints, as its last line, the repository's place and whether that is empty.
choose_place() {
    place=$(grep -s . "$claims" | while read -r name at; do [ "$name" != "$repository" ] || printf '%s\n' "$at"; done)
    if [ -z "$place" ] && [ ! -e "$link/.git" ]; then
        place=$(owners_copy)
        [ -n "$place$(ls -A)" ] || is_claimed ./ || place=./
    fi
    [ -z "$place" ] || claim
    if [ -z "$(ls -A "${place:-$link}" 2>/dev/null)" ]; then state=empty; else state=used; fi
    printf '%s %s\n' "$state" "${place:-"~"}"
}

# fetch [REFSPEC]: fetches all branches and tags, and from now on the refspec too.
fetch() {
    [ -e .git ] || git init -q . 2>/dev/null
    git config user.name Nightdesk && git config user.email nightdesk@localhost
    # A copy of this clone has other inodes, and git would read every file again.
    git config core.checkStat minimal && git config core.trustctime false
    git config push.default current # so that a bare `git push` gets as far as the refusal that says what to do
    git config remote.origin.url "$url"
    for each in '+refs/heads/*:refs/remotes/origin/*' ${1:+"$1"}; do
        git config --get-all remote.origin.fetch | grep -qxF -e "$each" || git config --add remote.origin.fetch "$each"
    done
    whole=
    [ "$(git rev-parse --is-shallow-repository)" = false ] || whole=--unshallow
    git fetch -q --prune --tags --force --no-recurse-submodules $whole origin && return
    echo "$repository could not be fetched. Call checkout again once the cause above has passed."
    exit 1
}

uses_lfs() {
    git grep -q 'filter=lfs' "$1" -- .gitattributes '*/.gitattributes'
}

# switch_to BRANCH COMMIT. LFS's files are left for `fill_in`, which gets them several at a time.
switch_to() {
    ! uses_lfs "$2" || git lfs install --local --force --skip-repo >/dev/null 2>&1 || true
    GIT_LFS_SKIP_SMUDGE=1 git checkout -q --no-track -B "$1" "$2"
}

# Adds LFS's files and the submodules to the checkout here, whose path is $1. What fails is told, and the rest goes on.
fill_in() (
    if ! uses_lfs HEAD; then
        true
    elif ! git lfs install --local --force --skip-repo >/dev/null 2>&1; then
        echo "git-lfs is not installed, so the LFS files in ${1:-the repository} are only pointers."
    elif ! said=$(git lfs pull 2>&1); then
        echo "Some LFS files in ${1:-the repository} are only pointers. \`git lfs pull\` failed:"
        printf '%s\n' "$said" | tail -n 3
    fi
    [ -e .gitmodules ] || exit 0
    git submodule -q sync || true
    git -c core.quotePath=false ls-files --stage | sed -n 's/^160000 [0-9a-f]* 0.//p' | while IFS= read -r path; do
        if said=$(GIT_LFS_SKIP_SMUDGE=1 git --literal-pathspecs submodule -q update --init -- "$path" 2>&1 </dev/null); then
            [ ! -e "./$path/.git" ] || (cd "./$path" && fill_in "$1$path/") </dev/null
        else
            echo "The submodule $1$path is missing. Unless it is a granted repository, it gets no credentials, and the" \
                "network's rules apply: $(printf '%s\n' "$said" | head -n 1)"
        fi
    done
)

# Puts the default branch, at `commit`, in the empty folder here.
clone_default() {
    fetch
    switch_to "$default" "$commit"
    fill_in ""
}

# Leaves the owner's version for the forge's, and brings along only what the Worker has done.
take_over() {
    before=$(git symbolic-ref -q --short HEAD || git rev-parse --short HEAD)
    own=$(git log --reverse --no-merges --format='%H %ae' HEAD --not "$copied" --remotes=origin |
        sed -n 's/ nightdesk@localhost$//p')
    stashed=
    git diff --quiet --ignore-submodules HEAD || { git stash -q && stashed=yes; }
    if ! switch_to "$branch" "refs/remotes/origin/$start"; then
        [ -z "$stashed" ] || git stash pop -q
        echo "Nothing was changed. Move those files away, and call checkout again."
        exit 1
    fi
    git update-ref refs/nightdesk/copied "$copied"
    echo "Checked out in $shown, which was a copy of it. $before keeps the owner's version: don't merge or push that."
    if [ -n "$own" ] && ! git cherry-pick $own >/dev/null 2>&1; then
        git cherry-pick --abort
        echo "Your commits don't fit origin/$start, and are still on $before. Cherry-pick them:" $own
    fi
    if [ -n "$stashed" ] && ! git stash pop -q >/dev/null 2>&1; then
        echo "Your edits conflict with origin/$start, and are kept in the stash. See \`git status\`."
    fi
}

has_own_work() {
    ! git diff --quiet HEAD || [ -n "$(git rev-list -1 --ignore-missing HEAD "refs/heads/$branch" --not --remotes=origin)" ]
}

# Checks `start` out as `branch`. A checkout that is there already is moved only if `moves` is set and nothing is lost.
check_out() {
    if [ "$place" = "~" ]; then
        mkdir -p "$link" && cd "$link"
        shown="~/repos/$repository (cd there first: commands start elsewhere, and no other copy is pushed)"
    else
        claim
        mkdir -p "$place" "${link%/*}" && cd "$place" && shown=$PWD
        [ -h "$link" ] || [ ! -d "$link" ] || rmdir "$link"
        ln -sfn "$PWD" "$link"
    fi
    fetch "$refspec"
    git remote set-head origin "$default" 2>/dev/null || true
    if ! git show-ref -q --verify "refs/remotes/origin/$start"; then # a restore may come after its branch has gone
        git remote set-head origin --auto >/dev/null
        start=HEAD
    fi
    copied=$(git config nightdesk.copied || true) moved=yes
    if [ -n "$copied" ] && ! git config nightdesk.branch >/dev/null; then
        take_over
    elif [ "$(git rev-parse -q --verify HEAD)" = "$(cat .git/nightdesk-prepared 2>/dev/null)" ]; then # new, or as prepared
        switch_to "$branch" "refs/remotes/origin/$start"
        git fetch -q . "refs/remotes/origin/$default:refs/heads/$default" 2>/dev/null || true # a prepared copy's is old
        echo "Checked out into $shown."
    elif [ -n "$moves" ] && ! has_own_work; then
        switch_to "$branch" "refs/remotes/origin/$start"
        echo "Checked out into $shown."
    else
        echo "Fetched into $shown. Your own work is untouched; merge origin/$start if you need what is new." \
            "A pull request is for $target."
        moved=
    fi
    rm -f .git/nightdesk-prepared
    git config nightdesk.branch "$branch"
    [ -z "$moved" ] || fill_in ""
    describe "$start"
    [ "$base" = "$start" ] || describe "$base"
    show_conventions
}

describe() {
    printf 'origin/%s %s\n' "$1" "$(git log -1 --format='%h %s' "refs/remotes/origin/$1" --)"
}

# The base's, since a pull request's own may be an outsider's.
show_conventions() {
    set -- $(echo "refs/remotes/origin/$base:AGENTS.md" | git cat-file --batch-check --follow-symlinks)
    [ "$2" = blob ] || return 0
    printf '\nIts conventions, from AGENTS.md on %s:\n' "$base"
    git cat-file blob "$1" | head -c "$most_bytes"
    [ "$3" -le "$most_bytes" ] || printf '\n[AGENTS.md goes on. Read the rest there.]'
}
