import base64
import re

from nightdesk.daemon.protocol.frames import Edit, Fetch, Read, Write
from tests.daemon.machine import every_kind


@every_kind
def test_operations_run_in_the_order_sent_and_treat_paths_as_text(machine):
    path, content = "-new folder/$(touch x) 'q'\n.txt", "é" * 2**19
    jobs = [machine.submit(op) for op in (Write(path, content + "a"), Edit(path, "a", "b"), Fetch([path]))]
    results = [machine.result(job) for job in jobs]
    assert base64.b64decode(results[2].files[path]).decode() == content + "b"
    assert [entry.name for entry in machine.workspace().iterdir()] == ["-new folder"]
    machine.ok(Write("~/note", "hello"))
    assert machine.ok("cat ~/note") == "hello"


def test_read_pages_by_whole_lines(machine):
    machine.ok("seq 9000 > numbers; printf '%020000d\\nnext\\n' 0 > wide")
    seen, line = "", 1
    while line:
        page, *rest = re.split(r"\[To go on, read from line (\d+)\.\]", machine.ok(Read("numbers", int(line))))
        seen, line = seen + page, rest and rest[0]
    assert seen == "".join(f"{n}\n" for n in range(1, 9001))
    assert re.search(r"Line 1 is cut short.*\n.*from line 2", machine.ok(Read("wide")))
    assert machine.ok(Read("wide", 2)) == "next\n"


def test_failures_name_their_cause(machine):
    machine.ok(r"mkdir folder; mkfifo pipe; printf 'a\0b' > binary; echo aaa > text; truncate -s 21M big")
    for operation, cause in [
        (Read("missing"), "does not exist"),
        (Read("folder"), "is a folder"),
        (Read("pipe"), "not a regular file"),
        (Read("binary"), "binary"),
        (Read("text", 5), "fewer than 5 lines"),
        (Read("text", 0), "from 1"),
        (Read("a\0b"), "NUL"),
        (Read(""), "path"),
        (Write("\ud800", "x"), "surrogate"),
        (Write("text", "\ud800"), "surrogate"),
        (Write("text", "\0"), "NUL"),
        (Write("pipe", "x"), "not a regular file"),
        (Write("text/below", "x"), "text"),
        (Edit("text", "b", "c"), "does not occur"),
        (Edit("text", "aa", "c"), "occurs 2 times in text, at line 1."),
        (Edit("text", "", "c"), "empty"),
        (Fetch(["text", "missing"]), "missing does not exist"),
        (Fetch(["text", "big"]), "20 MiB"),
    ]:
        assert cause in machine.fails(operation)
    assert machine.ok(Read("text")) == "aaa\n"


def test_a_failed_edit_gives_the_matches_or_the_nearest_and_all_replaces_each(machine):
    source = "def add(a, b):\r\n\treturn a + b\r\n\r\ndef take(a, b):\r\n\treturn a - b\r\n"
    machine.ok(Write("sums.py", source))
    for old, told in [
        ("a, b", "occurs 2 times in sums.py, at lines 1, 4."),
        (
            "def take(a, b):\n    return a - b",
            "line 4, and differs only in white space:\ndef take(a, b):\n\treturn a - b",
        ),
        ("def take(x, b):", "The nearest match is at line 4:\ndef take(a, b):"),
        ("def ad(a,b):\n\treturn a + b", "The nearest match is at line 1:\ndef add(a, b):\n\treturn a + b"),
        ("4\tdef take(a, b):", "Leave out the line numbers that `read` adds."),
        ("import socket", "Nothing there is like it."),
    ]:
        assert told in machine.fails(Edit("sums.py", old, "x"))
    assert "at lines 1, 4." in machine.ok(Edit("sums.py", "b):\n", "b):\n\tpass\n", all=True))
    assert (machine.workspace() / "sums.py").read_bytes().decode() == source.replace("):\r\n", "):\r\n\tpass\r\n")


@every_kind
def test_edit_keeps_other_bytes_line_endings_mode_and_links(machine):
    machine.ok(r"printf '\351 one\r\ntwo\r\nthree' > real; chmod 751 real; ln -s real link")
    machine.ok(Edit("link", "one\ntwo", "1\n2"))
    machine.ok(Edit("link", "three", "3\n4"))
    real = machine.workspace() / "real"
    assert real.read_bytes() == b"\xe9 1\r\n2\r\n3\r\n4"
    assert real.stat().st_mode & 0o777 == 0o751


@every_kind
def test_a_sandbox_that_an_older_daemon_started_gets_this_ones_file_operations(machine):
    machine.ok("echo one > file; sleep 100 >/dev/null 2>&1 &")
    machine.kill()
    (machine.data / "sessions/s1/control/operations.sh").write_text("# knows none of them\n")
    machine.start()
    assert machine.ok(Read("file")) == "one\n"
