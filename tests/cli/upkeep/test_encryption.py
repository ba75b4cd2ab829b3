"""Encrypted backups, judged by the real `age`."""

import random
import resource
import shutil
import subprocess
import tomllib
import zipfile
from unittest.mock import ANY

import pytest

from nightdesk.cli import folder
from nightdesk.shared.db.schema import File
from tests.cli.command import complaint, nightdesk
from tests.support.programs import missing


def run(*command):
    if not shutil.which(command[0]):
        missing(f"{command[0]} is not installed: apt install age")
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def new_key(path):
    run("age-keygen", "-o", path)
    return run("age-keygen", "-y", path)


@pytest.fixture
def identity(story, tmp_path):
    keys = new_key(tmp_path / "spare.txt"), new_key(tmp_path / "key.txt")
    (story.data / "nightdesk.toml").write_text(f"[backup]\nrecipients = {list(keys)}")
    folder.write(story.data, "secret_key", "the-secret-key")
    story.starts("member-1", "Count the zebras", "zoo")
    (tmp_path / "out").mkdir()
    return tmp_path / "key.txt"


def test_age_opens_it_and_it_comes_back_whole(story, identity, command, tmp_path):
    assert "It is encrypted" in command("backup", tmp_path / "out", "--data", story.data)
    (file,) = (tmp_path / "out").iterdir()
    assert (file.suffixes, file.stat().st_mode & 0o777) == ([".zip", ".age"], 0o600)
    assert b"manifest" not in file.read_bytes()
    run("age", "-d", "-i", tmp_path / "spare.txt", "-o", plain := tmp_path / "plain.zip", file)
    with zipfile.ZipFile(plain) as opened:
        assert opened.read("folder/secret_key") == b"the-secret-key\n"
    run("age", "-a", "-r", run("age-keygen", "-y", identity), "-o", armored := tmp_path / "armored", plain)
    identity.write_bytes(b"\xef\xbb\xbf" + identity.read_bytes().replace(b"\n", b"\r\n"))  # as Notepad saves it
    before = story.dump()
    for number, source in enumerate((file, plain, armored)):
        command("restore", source, "--latest", "--identity", identity, "--data", new := tmp_path / f"new{number}")
        assert {path.name for path in new.iterdir()} == {"nightdesk.db", "nightdesk.toml", "secret_key", "service.lock"}
        story.move_to(new / "nightdesk.db")
        assert story.dump() == before | {"audit": ANY}  # which has the restore too


def test_a_wrong_key_or_a_damaged_file_is_refused_and_leaves_nothing(story, identity, command, tmp_path):
    command("backup", file := tmp_path / "desk.age", "--data", story.data)

    def refusal(*flags):
        said = command("restore", file, *flags, "--data", tmp_path / "new", refused=True)
        assert not (tmp_path / "new").exists()
        return said

    assert "Pass --identity" in refusal()
    assert "Cannot read the identity" in refusal("-i", tmp_path / "absent")
    (tmp_path / "public").write_text(new_key(tmp_path / "other"))
    assert "no private key" in refusal("-i", tmp_path / "public")
    assert "no private key" in refusal("-i", file)
    assert "not encrypted for the key" in refusal("-i", tmp_path / "other")
    whole = file.read_bytes()
    for damaged in (whole[:-100], whole[:40], whole[:-50] + bytes(50)):
        file.write_bytes(damaged)
        assert "damaged or cut short" in refusal("-i", identity)


@pytest.mark.parametrize("size", [0, 2**20], ids=["at the end", "on the way"])
def test_a_write_that_fails_leaves_no_file(story, identity, tmp_path, size):
    content = random.Random(1).randbytes(size + 50_000)
    story.write(lambda tx: tx.add(File(space="team", name="noise", size=len(content), content=content)))

    def small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))

    whole_bytecode = {"PYTHONDONTWRITEBYTECODE": "1"}  # Python would cache files that the limit has cut
    done = nightdesk("backup", tmp_path / "out", "--data", story.data, env=whole_bytecode, preexec_fn=small_files)
    assert "too large" in complaint(done)
    assert not list((tmp_path / "out").iterdir())


def test_init_takes_a_public_key_and_a_network_and_never_repeats_a_private_key(tmp_path):
    key = new_key(tmp_path / "key.txt")
    private = (tmp_path / "key.txt").read_text().split()[-1]
    flags = ["init", "--yes", "--no-check", "--router=a", "--worker=b", "--network=none", "--data", tmp_path]
    said = complaint(nightdesk(*flags, f"--backup-recipient={private}"))
    assert "must be a public key" in said
    assert private not in said
    assert nightdesk(*flags, f"--backup-recipient={key}").returncode == 0
    written = tomllib.loads((tmp_path / "nightdesk.toml").read_text())
    assert (written["backup"], written["sandbox"]["network"]) == ({"recipients": [key]}, "none")


def test_init_takes_keys_whose_comments_hold_commas(tmp_path):
    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "laptop, at work", "-f", tmp_path / "ssh")
    keys = [(tmp_path / "ssh.pub").read_text().strip(), new_key(tmp_path / "key.txt")]
    flags = "--yes", "--no-check", "--api-base=http://127.0.0.1:8000/v1", "--router=small", "--worker=large"
    nightdesk("init", *flags, "--backup-recipient", ", ".join(keys), "--data", tmp_path)
    assert tomllib.loads((tmp_path / "nightdesk.toml").read_text())["backup"]["recipients"] == keys
