"""Clones a repository, and makes git in the clone agree with the files that were copied as they stood.

The clone is then clean, and whatever git writes back, as `stash` and `reset` do, is the file as it was found.
"""

import os
import re
import stat
from pathlib import Path

from nightdesk.daemon.workspace.filters import AS_FOUND, Filters, install_script
from nightdesk.daemon.workspace.git import Git, append, pattern, quoted

UNCOMMITTED = "Uncommitted changes that were in the original when this copy was made"
_AUTHOR = "uncommitted@localhost"  # the scripts know that commit by these two
_OWN = ".git/nightdesk"
_SETTINGS = ("core.autocrlf", "core.eol", "core.symlinks")
_SPARSE = ("core.sparseCheckout", "core.sparseCheckoutCone")


def clone(source: Path, target: Path) -> None:
    """Clone every local branch, without files. Only what they reach is packed, which leaves stashes behind."""
    original, copy = Git(source, as_owner=True), Git(target)
    method = "--no-hardlinks" if _is_partial(original) else "--shared"  # a partial clone lacks objects to pack
    Git(target, as_owner=True)("clone", "-q", "--bare", "--template=", "--origin=origin", method, str(source), ".git")
    if method == "--shared" and (borrowed := target / ".git/objects/info/alternates").exists():
        # Git's transport would unpack every object to check it, which takes ten times as long.
        copy("pack-objects", "-q", "--all", "--delta-base-offset", "--window=0", ".git/objects/pack/pack")
        borrowed.unlink()
    copy("config", "core.bare", "false")
    copy("config", "--remove-section", "remote.origin")
    commit = original("rev-parse", "-q", "--verify", "HEAD", check=False).strip()
    if branch := original("symbolic-ref", "-q", "HEAD", check=False).strip():
        copy("symbolic-ref", "HEAD", branch)
    else:
        copy("update-ref", "--no-deref", "HEAD", commit)
    if commit:
        copy("read-tree", "HEAD")


def settle(source: Path, target: Path, notes: Path) -> None:
    """Make git in the clone agree with the copied files, and write what a diff will need into the folder `notes`."""
    original, copy = Git(source, as_owner=True), Git(target)
    settings = {name: original.setting(name) for name in (*_SETTINGS, *_SPARSE)}
    append(notes / "start", [copy("rev-parse", "-q", "--verify", "HEAD", check=False).strip()])
    _configure(copy, settings, _SETTINGS)
    _copy_patterns(original, copy)
    if original.setting("core.fileMode") == "false":
        _take_modes_from_index(copy)
    _keep_forms(original, copy, settings)
    copy("update-index", "-q", "--refresh", check=False)
    changed = copy.entries("diff-files", "--name-only")
    sparse = settings["core.sparseCheckout"] == "true"
    changed = _hide_as_the_original_does(original, copy, changed, sparse=sparse)
    _commit_the_rest(copy, changed, notes)
    _note_origins(original, copy)
    if sparse:
        append(target / ".git/info/sparse-checkout", _lines(original.own_file("info/sparse-checkout")))
        _configure(copy, settings, _SPARSE)
        if _is_partial(original):  # or git would not commit while the files outside the checkout are missing
            copy("config", "extensions.partialClone", "origin")


def _note_origins(original: Git, copy: Git) -> None:
    """Record what the original is a clone of, so that `checkout` can use this copy. A remote's credentials stay out."""
    remotes = original("config", "--get-regexp", r"^remote\..*\.url$", check=False).lower()
    paths = re.findall(r"(?m)[/:]((?:[\w.+-]+/)*[\w.+-]+?)(?:\.git)?/?$", remotes)
    if paths and (head := copy("rev-parse", "-q", "--verify", "HEAD", check=False).strip()):
        copy("config", "nightdesk.copied", head)
        for path in paths:
            copy("config", "--add", "nightdesk.original", f"/{path}")


def _is_partial(original: Git) -> bool:
    return bool(original("config", "--get-regexp", r"^remote\..*\.promisor$", check=False))


def _configure(copy: Git, settings: dict[str, str], names: tuple[str, ...]) -> None:
    """Copy the named git settings, and no others, since those can hold keys and commands."""
    for name in filter(settings.get, names):
        copy("config", name, settings[name])


def _copy_patterns(original: Git, copy: Git) -> None:
    """Copy the ignore rules and attributes that are in no commit: the repository's own, and the user's."""
    usual = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "git")
    for own, setting, name in (
        ("exclude", "core.excludesFile", "ignore"),
        ("attributes", "core.attributesFile", "attributes"),
    ):
        append(copy.folder / ".git/info" / own, _lines(original.own_file(f"info/{own}")))
        if lines := _lines(original.folder / (original.setting(setting, "path") or usual / name)):
            append(copy.folder / _OWN / name, lines)
            copy("config", setting, f"{_OWN}/{name}")


def _take_modes_from_index(copy: Git) -> None:
    """Set each file's mode from the index, for an original whose modes mean nothing, as on a Windows drive."""
    for entry in copy.entries("ls-files", "--stage"):
        mode, file = int(entry[:6], 8), copy.folder / entry.partition("\t")[2]
        if stat.S_ISREG(mode) and _is_plain(file, copy):
            file.chmod(stat.S_IMODE(mode))


def _keep_forms(original: Git, copy: Git, settings: dict[str, str]) -> None:
    """Set attributes and filters for each file that git would otherwise store or check out in another form."""
    paths = copy.entries("ls-files", "--cached", "--others")
    attributes: dict[str, dict[str, str]] = {}
    fields = copy.entries("check-attr", "--all", "--stdin", paths=paths)
    for path, name, value in zip(fields[::3], fields[1::3], fields[2::3], strict=True):
        attributes.setdefault(path, {})[name] = value
    filters, pins = Filters(original, copy), []
    converts = settings["core.autocrlf"] in ("true", "input")
    listed = copy.entries("ls-files", "--eol", "--cached", "--others") if attributes or converts else []
    for entry in listed:
        facts, _, path = entry.partition("\t")
        if not _is_plain(file := copy.folder / path, copy):
            continue
        own, (stored, found) = attributes.get(path, {}), (word[2:] for word in facts.split()[:2])
        if own.get("filter", "unset") not in ("set", "unset"):
            pin = filters.add(own["filter"], path, tracked=bool(stored), diff=own.get("diff"))
        elif own.get("working-tree-encoding", "").upper() in ("UTF-16", "UTF-32") or (
            own.get("ident") == "set" and b"$Id" in file.read_bytes()
        ):
            pin = f"filter={AS_FOUND}"  # either byte order, and any text after $Id, is stored alike
        else:
            pin = _ending_pin(stored, found, own, settings)
        if pin == f"filter={AS_FOUND}":
            filters.add(AS_FOUND, path, tracked=bool(stored) and "working-tree-encoding" in own)
        if pin:
            pins.append(f"{quoted(path)} {pin}")
    drivers = _named_drivers(copy, paths)
    append(copy.folder / ".git/info/attributes", pins)
    filters.install(drivers)


def _named_drivers(copy: Git, paths: list[str]) -> list[str]:
    names = [path for path in paths if Path(path).name == ".gitattributes"]
    files = [copy.folder / name for name in (*names, ".git/info/attributes", f"{_OWN}/attributes")]
    lines = (line for file in files if _is_plain(file, copy) for line in _lines(file))
    return [driver for line in lines for driver in re.findall(r"\sfilter=(\S+)", line)]


def _ending_pin(stored: str, found: str, attributes: dict[str, str], settings: dict[str, str]) -> str | None:
    """Return the attributes under which a file keeps the line endings that it was found with, if it needs any."""
    text, autocrlf = attributes.get("text"), settings["core.autocrlf"]
    if text == "unset" or not (text or "eol" in attributes or autocrlf in ("true", "input")):
        return None
    if stored in ("crlf", "mixed"):
        return "-text"  # it was committed before the rule
    if found == "mixed":
        return f"filter={AS_FOUND}"
    usual = {"true": "crlf", "input": "lf"}.get(autocrlf) or ("crlf" if settings["core.eol"] == "crlf" else "lf")
    return f"eol={found}" if found in ("lf", "crlf") and found != attributes.get("eol", usual) else None


def _hide_as_the_original_does(original: Git, copy: Git, changed: list[str], *, sparse: bool) -> list[str]:
    """Hide the changes that the original hides from git, and return the others.

    Only skip-worktree outlasts a reset, so it stands in for assume-unchanged too.
    """
    flagged = {entry[2:] for entry in original.entries("ls-files", "-v") if entry[0] == "S" or entry[0].islower()}
    # In a sparse checkout, git takes the flag off any file that is there.
    hidden = {path for path in changed if path in flagged and not (sparse and os.path.lexists(copy.folder / path))}
    if hidden:
        copy("update-index", "--skip-worktree", "-z", "--stdin", paths=hidden)
    return [path for path in changed if path not in hidden]


def _commit_the_rest(copy: Git, changed: list[str], notes: Path) -> None:
    """Commit the owner's uncommitted changes. Otherwise `git checkout .` would undo them, and so would the diff."""
    others = copy.entries("ls-files", "--others")
    append(copy.folder / ".git/info/exclude", (pattern(path) for path in others if path.endswith("/")))  # repositories
    new = [path for path in others if not path.endswith("/")]
    if not (changed or new):
        return
    copy("checkout-index", f"--prefix={notes}/committed/", "-z", "--stdin", paths=changed, check=False)
    # What git refuses, such as a file that is not in its declared encoding, stays as it is in the original.
    copy("add", "--update", "--ignore-errors", check=False)
    copy("update-index", "--add", "--replace", "-z", "--stdin", paths=new, check=False)
    parent = copy("rev-parse", "-q", "--verify", "HEAD", check=False).strip()
    tree = copy("write-tree", "--missing-ok").strip()
    if parent and tree == copy("rev-parse", "HEAD^{tree}").strip():
        return
    command = ["git", "commit-tree", tree, "-m", UNCOMMITTED, *(["-p", parent] if parent else [])]
    commit = copy.run(["env", f"GIT_AUTHOR_EMAIL={_AUTHOR}", *command]).strip()
    copy("update-ref", "HEAD", commit)
    (copy.folder / _OWN).mkdir(exist_ok=True)
    install_script(copy)
    append(notes / "uncommitted", [commit, *(path for path in (*changed, *new) if "\n" not in path)])


def _is_plain(file: Path, copy: Git) -> bool:
    """Return whether this is a regular file, with no symlink on the way that could lead out of the copy."""
    return os.path.isfile(file) and file.resolve() == copy.folder.resolve() / file.relative_to(copy.folder)


def _lines(file: Path) -> list[str]:
    return [*map(os.fsdecode, file.read_bytes().splitlines())] if os.path.isfile(file) else []
