"""A file's encoding, byte order mark and line endings are kept, or the tool refuses and says what the file is."""

import codecs

from hypothesis import given, settings
from hypothesis import strategies as st

from nightdesk.daemon.jobs.text_files import TextFile
from nightdesk.daemon.protocol.frames import Edit, Read, Write

FORMS = [
    (mark, encoding, ending)
    for mark, encoding in [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (codecs.BOM_UTF32_LE, "utf-32-le"),
    ]
    for ending in ("\n", "\r\n")
] + [(b"", "utf-8", "\r")]


def placed(machine, content):
    machine.ok("true")
    (file := machine.workspace() / "file").write_bytes(content)
    return file


def test_read_edit_and_write_keep_each_form_of_unicode(machine):
    for mark, encoding, ending in FORMS:
        file = placed(machine, mark + f"café{ending}ouvert{ending}".encode(encoding))
        assert machine.ok(Read("file")).startswith(f"café{ending}ouvert")
        machine.ok(Edit("file", "café\nouvert", "café\nfermé\n筆記"))
        assert file.read_bytes() == mark + f"café{ending}fermé{ending}筆記{ending}".encode(encoding)
        for content in ("un\ndeux\n", "\ufeffun\r\ndeux\n"):
            machine.ok(Write("file", content))
            assert file.read_bytes() == mark + f"un{ending}deux{ending}".encode(encoding)


def test_utf_16_is_paged_by_its_own_lines(machine):
    placed(machine, "".join(f"上{n}\n" for n in range(1, 9001)).encode("utf-16"))  # one byte of 上 is that of \n
    assert "To go on" in machine.ok(Read("file"))
    assert machine.ok(Read("file", 8999)) == "上8999\n上9000\n"


def test_an_older_encoding_takes_only_ascii(machine):
    for original in ("café\nopen\n".encode("latin-1"), "表示\nopen\n".encode("shift_jis")):
        file = placed(machine, original)
        assert "not UTF-8" in machine.ok(Read("file"))
        for change in (Edit("file", "open", "fermé"), Edit("file", "caf\ufffd", "x"), Write("file", "fermé\n")):
            assert "not UTF-8" in machine.fails(change)
        assert file.read_bytes() == original
        machine.ok(Edit("file", "open", "shut"))
        assert file.read_bytes() == original.replace(b"open", b"shut")
    placed(machine, "表".encode("shift_jis"))  # its second byte is that of a backslash
    assert "not UTF-8" in machine.fails(Edit("file", "\\", "/"))


def test_what_is_not_text_is_named_and_left_alone(machine):
    for original, kind in [
        (b"\x89PNG\r\n\0\0name", "binary"),
        ("name\n".encode("utf-16-le"), "UTF-16"),
        ("name\n".encode("utf-16") + b"x", "UTF-16"),
    ]:
        file = placed(machine, original)
        for operation in (Read("file"), Edit("file", "n", "longer"), Write("file", "text")):
            assert kind in machine.fails(operation)
        assert file.read_bytes() == original
    machine.ok(Write("file", "AAE=", base64=True))
    assert file.read_bytes() == b"\0\1"


def test_with_mixed_endings_each_line_keeps_its_own(machine):
    file = placed(machine, b"a\r\nb\nc\r\nd\ne\nf\n")
    machine.ok(Edit("file", "a\nb\nc", "a\nb\nC"))
    machine.ok(Edit("file", "C", "C\nmore"))
    assert file.read_bytes() == b"a\r\nb\nC\r\nmore\r\nd\ne\nf\n"
    machine.ok(Write("file", "a\nb\nnew\nC\nd\n"))
    assert file.read_bytes() == b"a\r\nb\nnew\nC\r\nd\n"
    assert "line endings" in machine.fails(Edit("file", "a\r\n", "a\n"))


def test_a_new_file_is_written_as_given_and_an_old_one_keeps_its_mode_and_links(machine):
    machine.ok(Write("real", "\ufeffa\r\nb\r\n"))
    machine.ok("chmod 750 real; ln real hard; ln -s real soft")
    assert "CRLF" in machine.ok(Write("soft", "c\n"))
    folder = machine.workspace()
    assert (folder / "hard").read_bytes() == codecs.BOM_UTF8 + b"c\r\n"
    assert ((folder / "soft").is_symlink(), (folder / "real").stat().st_mode & 0o777) == (True, 0o750)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["a", "é", "\n", "\r\n"])), st.lists(st.sampled_from(["a", "é", "\n", "\r\n"])))
def test_an_edit_changes_no_byte_outside_its_text(before, after):
    before, after = "".join(before), "".join(after)
    file = TextFile.of("file", f"{before}old{after}".encode())
    assert file.edited("old", "new")[0] == f"{before}new{after}".encode()
    assert file.rewritten(file.text.replace("\r\n", "\n")) == file.text.encode()


def test_a_file_that_is_ascii_so_far_keeps_the_encoding_that_it_declares(machine):
    for start in ('<?xml version="1.0" encoding="{}"?>', "#!/bin/python\n# -*- coding: {} -*-", "<p><meta charset={}>"):
        file = placed(machine, content := f"{start.format('ISO-8859-1')}\nouvert\n".encode())
        assert "ISO-8859-1" in machine.fails(Edit("file", "ouvert", "fermé"))
        assert "ISO-8859-1" in machine.fails(Write("file", f"{content.decode()}fermé"))
        assert file.read_bytes() == content
        machine.ok(Edit("file", "ouvert", "ferme"))
        machine.ok(Write("file", f"{start.format('UTF-8')}\nfermé\n"))
