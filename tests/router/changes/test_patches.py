"""Patches that real git made are read in pages."""

import os
import random
import subprocess

import pytest

from nightdesk.router.changes import patches
from tests.cli.command import commit_all, git

NAMES = ["a b/c b/d", 'quo"te\\', "new\nline", "tab\there", "é", "<img src=x>", "diff --git a b", "-n", "end "]


@pytest.fixture
def patch_of(tmp_path):
    def write(files):
        for name, content in files.items():
            (file := tmp_path / os.fsdecode(name)).parent.mkdir(parents=True, exist_ok=True)
            file.unlink() if content is None else file.write_bytes(content)

    def patch_of(before, after):
        write({"kept": b""} | before)
        commit_all(tmp_path)
        write(after)
        git(tmp_path, "add", "-A")
        command = ["git", "diff-index", "--cached", "-p", "--binary", "--no-renames", "HEAD"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout

    return patch_of


def pages_of(patch):
    outline = patches.outline(patch)
    return [
        [
            (outline.changes[part.number], line)
            for part in page
            for line in patches.lines(patch[part.start : part.end], part)
        ]
        for page in outline.pages
    ]


def test_each_changed_line_is_on_one_page_with_its_true_number(patch_of):
    chance, before, after = random.Random(1), {}, {}
    disguises = [b"", b"@@ -1 +1 @@", b"diff --git a/x b/x", b"++ b/x", b"-- a/x", b"\\ No newline"]
    for name, size in {"long": 9000, "short": 3, **{f"f{n}": chance.randint(1, 500) for n in range(30)}}.items():
        before[name] = [chance.choice(disguises) + b" %d" % number for number in range(size)]
        after[name] = [
            line if chance.random() < 0.9 else line + b"!" for line in before[name] if chance.random() < 0.95
        ]
    patch = patch_of(*({name: b"\n".join(lines) for name, lines in side.items()} for side in (before, after)))
    pages = pages_of(patch)
    assert len(pages) > 20
    assert max(map(len, pages)) <= patches.PAGE_LINES
    shown = [each for page in pages for each in page]
    for change, line in shown:
        for side, number in ((before, line.old), (after, line.new)):
            assert not number or side[change.name][number - 1].decode() == line.text
    for name in before:
        gone = {line.old for change, line in shown if change.name == name and line.kind == "removed"}
        rebuilt = [text for number, text in enumerate(before[name], 1) if number not in gone]
        for line in (line for change, line in shown if change.name == name and line.kind == "added"):
            rebuilt.insert(line.new - 1, line.text.encode())
        assert rebuilt == after[name]
    assert patches.outline(patch).added == sum(line.kind == "added" for _, line in shown)


def test_any_file_name_is_read_back_and_shown_on_one_line(patch_of):
    names = [*map(os.fsencode, NAMES), b"bad\xff", "txt.\u202egpj".encode()]
    changes = patches.outline(patch_of({}, {name: name for name in names})).changes
    assert {change.path for change in changes} == set(names)
    assert {"new\\nline", "bad\\xff", "txt.<U+202E>gpj", "é"} <= {change.name for change in changes}


def test_what_happened_to_each_file_is_named(patch_of):
    before = {"old": b"same\n", "gone": b"gone\n", "logo": b"\0\1", "wide": b""}
    after = {"old": None, "moved": b"same\n", "gone": None, "logo": b"\0\2", "empty": b"", "wide": b"x" * 10**6}
    patch = patch_of(before, after)
    assert {each.name: (each.kind, each.old_name, each.binary) for each in patches.outline(patch).changes} == {
        "empty": ("added", "", False),
        "gone": ("deleted", "", False),
        "logo": ("changed", "", True),
        "moved": ("renamed", "old", False),
        "wide": ("changed", "", False),
    }
    (wide,) = [line for change, line in pages_of(patch)[0] if line.kind == "added"]
    assert (len(wide.text), wide.cut) == (patches.LINE_CHARS, True)
