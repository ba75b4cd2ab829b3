"""`ci_log` shows the step that failed, in the formats that the runners write, and pages the rest."""

import re

import pytest

from nightdesk.daemon.protocol.frames import MAX_OUTPUT_CHARS
from nightdesk.router.channels.base import ChannelError
from tests.router.channels.forge.test_calls import (
    server,  # noqa: F401
    using,
)
from tests.support.services.github_server import GitHubServer
from tests.support.services.gitlab_server import GitLabServer

pytestmark = pytest.mark.parametrize("server", [GitHubServer, GitLabServer], indirect=True)

FAILURE = "FAILED test_total - assert 4 == 5"


def noise(word, count=2000):
    return [f"{word} number {number} of many" for number in range(count)]


def actions(output):
    """A step that may fail and does, the one that counts, one that always runs, and the clean-up."""
    steps = [
        ["Current runner version: '2.320.0'", *noise("Installing")],
        ["##[group]Run make lint", "##[endgroup]", "Too long", "##[error]Process completed with exit code 2."],
        ["##[group]Run make test", "\x1b[36;1mmake test\x1b[0m", "##[endgroup]", *output, "##[error]Exit code 1."],
        ["##[group]Run docker compose logs", "##[endgroup]", *noise("Removing")],
        ["Post job cleanup.", *noise("Removing"), "Cleaning up orphan processes"],
    ]
    log = "".join(f"2030-01-01T00:0{n}:01.1234567Z {line}\r\n" for n, step in enumerate(steps) for line in step)
    times = {"started_at": "2030-01-01T00:02:00Z", "completed_at": "2030-01-01T00:02:01Z"}
    return log, {"steps": [{"name": "Test", "conclusion": "failure"} | times]}


def runner(output, stamp="2030-01-01T00:00:00.123456Z 01O"):
    """https://github.com/gitlabhq/gitlab-runner/blob/main/common/buildlogger/internal/timestamper/timestamper.go"""

    def section(name, title, lines):
        start, end = (f"section_{edge}:1893456000:{name}\r\x1b[0K" for edge in ("start", "end"))
        body = "".join(f"{stamp and stamp + ' '}{line}\n" for line in lines)
        if not stamp:
            return f"{start}\x1b[36;1m{title}\x1b[0;m\n{body}{end}"
        return f"{stamp} {start}\n{stamp}+\x1b[36;1m{title}\x1b[0;m\n{body}{stamp} {end}\n"

    own = ["section_start:1893456000:mine[collapsed=true]\r\x1b[0KMine", "section_end:1893456000:mine\r\x1b[0K"]
    log = section("get_sources", "Getting source from Git repository", noise("Installing"))
    log += section("step_script", 'Executing "step_script" stage', ["\x1b[32;1m$ make test\x1b[0;m", *own, *output])
    log += section("after_script", "Running after_script", noise("Removing"))
    log += section("cleanup_file_variables", "Cleaning up project directory", [])
    return f"{log}{stamp and stamp + ' '}\x1b[31;1mERROR: Job failed: exit code 1\n", {}


def failed(server, output, **options):  # noqa: F811
    log, more = actions(output) if isinstance(server, GitHubServer) else runner(output, **options)
    run = server.ci_failure("main", log, **more)
    return lambda *page: using(server.settings(), lambda channel: channel.ci_log(server.repository, run, *page))


@pytest.mark.parametrize("options", [{}, {"stamp": ""}])
def test_the_failed_step_is_shown_without_what_came_before_or_after(server, options):  # noqa: F811
    shown = failed(server, ["10%\r50%\r\x1b[K100%", f"\x1b[31m{FAILURE}\x1b[0m"], **options)()
    assert f"\n100%\n{FAILURE}\n" in shown
    assert "make test" in shown
    assert not re.search(r"Installing|Too long|Removing|2030|01O|\x1b|\r|section_|endgroup", shown)
    assert isinstance(server, GitHubServer) or "ERROR: Job failed: exit code 1" in shown


@pytest.mark.parametrize("opening", ["Print service container logs: 0a_db", "Stop and remove container: 0a_job"])
def test_stopping_containers_is_clean_up_too(server, opening):  # noqa: F811
    log, more = runner([FAILURE])
    if isinstance(server, GitHubServer):  # with no action to clean up after, this comes straight after the last step
        lines = ["##[group]Run make test", FAILURE, "##[error]Exit code 1.", opening, *noise("Removing")]
        log = "".join(f"2030-01-01T00:00:01.1234567Z {line}\n" for line in lines)
    run = server.ci_failure("main", log, **more)
    shown = using(server.settings(), lambda channel: channel.ci_log(server.repository, run))
    assert (FAILURE in shown, "Removing" in shown) == (True, False)


def test_a_long_step_keeps_its_command_its_errors_and_its_end(server):  # noqa: F811
    shown = failed(server, [*noise("Passed"), FAILURE, *noise("Stopping"), "The last word"])()
    assert len(shown) <= MAX_OUTPUT_CHARS
    assert all(words in shown for words in ("make test", FAILURE, "The last word", "left out"))


def test_the_whole_log_can_be_paged(server):  # noqa: F811
    read = failed(server, [FAILURE, "x" * 40_000])
    job, line, pages = re.search(r"job (\d+)", read())[1], "1", []
    while line:
        pages.append(read(job, int(line)))
        line = next(iter(re.findall(r"goes on at line (\d+)", pages[-1])), None)
    whole = "\n".join(pages)
    assert max(map(len, pages)) <= MAX_OUTPUT_CHARS
    assert re.findall("Installing.*", whole) == noise("Installing")
    assert (whole.count(FAILURE), sum(map(len, re.findall("(?m)^x+$", whole)))) == (1, 40_000)
    assert "Removing number 1999" in whole
    assert "has only" in read("tests", 10**6)
    with pytest.raises(ChannelError, match=r"These failed: .*tests"):
        read("absent", 1)
