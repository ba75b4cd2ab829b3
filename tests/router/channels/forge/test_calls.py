"""The forges' settings, and the calls that store nothing, against the stand-ins."""

import asyncio
import base64
import tomllib
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from unittest.mock import AsyncMock

import httpx
import pytest
from standardwebhooks import Webhook

from nightdesk.router.channels.base import (
    ChannelError,
    CredentialsError,
    Followed,
    Hook,
    Outgoing,
    UnreadableError,
    UnverifiedError,
    channel_module,
)
from nightdesk.router.channels.forge import scratch
from nightdesk.router.channels.hub import Hub
from nightdesk.router.intake.incoming import Attachment
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.settings.main import Settings
from tests.support import launch
from tests.support.service import NIGHTDESK, environment
from tests.support.services.github_server import GitHubServer
from tests.support.services.gitlab_server import GitLabServer
from tests.support.services.mail_servers import certificate


def using(toml, work=lambda channel: asyncio.sleep(0)):
    async def run():
        ((source, section),) = tomllib.loads(toml).items()
        async with httpx.AsyncClient(trust_env=False) as http:
            channel = channel_module(source).open_channel(Hub(source, Settings(**{source: section}), None, http))
            try:
                return await work(channel)
            finally:
                await channel.close()

    return asyncio.run(run())


@pytest.fixture(params=[GitHubServer, pytest.param(GitLabServer, marks=pytest.mark.long)])
def server(request, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with request.param(tmp_path) as server:
        yield server


@pytest.mark.parametrize(
    ("toml", "cause"),
    [
        ('[github.repositories."acme/shop"]', "needs github.token, or github.app_id"),
        ('[github]\ntoken = "t"\napp_id = 1', "not both"),
        ('[github]\napp_id = 1\nprivate_key_file = "absent.pem"', "absent.pem: No such file"),
        (f'[github]\napp_id = 1\nprivate_key_file = "{__file__}"', "is not an App's .pem key"),
        ('[github]\ntoken = "t"\nrepositories.shop = {}', "'shop' is not a name like"),
        ('[github]\ntoken = "t"\nwebhook_secret = ""', "webhook_secret is empty"),
        ('[gitlab]\ntoken = "two\\nlines"', "gitlab.token has a character"),
        ('[gitlab]\nwebhook_secret = "s"', "needs gitlab.token"),
        ('[gitlab]\ntoken = "t"\nwebhook_secret = "whsec_"', "not a signing token"),
    ],
)
def test_a_wrong_setting_is_named(toml, cause):
    with pytest.raises(UserError, match=cause):
        using(toml)


def test_a_check_names_our_account_or_the_fault(server):
    def check(toml):
        return using(toml, lambda channel: channel.check())

    assert check(server.settings()) == "nightdesk"
    with pytest.raises(CredentialsError, match=r"answered 401.*set a new git(hub|lab).token") as refused:
        check(server.settings().replace(server.token, "revoked-token"))
    assert "revoked-token" not in str(refused.value)
    with pytest.raises(ChannelError, match=r"answered 404 .*absent"):
        check(server.settings().replace("shop", "absent"))


def doctor(server, folder, **env):
    """What the real command says of this forge."""
    (folder / "nightdesk.toml").write_text(server.settings())
    inherited = {name: value for name, value in environment().items() if "SSL" not in name and "_CA_" not in name}
    command = [NIGHTDESK, "doctor", "--data", folder]
    said = launch.run(command, env=inherited | env, cwd=folder, timeout=120).stdout
    return " ".join(said.split())


@pytest.mark.parametrize("kind", [GitHubServer, pytest.param(GitLabServer, marks=pytest.mark.long)])
def test_the_doctor_trusts_ssl_cert_file_and_names_a_token_that_cannot_push(kind, tmp_path):
    trusted = certificate(tmp_path)
    with kind(tmp_path / "forge", tls=trusted) as server:
        assert "set SSL_CERT_FILE" in doctor(server, tmp_path)
        assert not server.requests
        assert "Set up as nightdesk" in doctor(server, tmp_path, SSL_CERT_FILE=trusted.name)  # git runs elsewhere
        assert server.asked("GET", r"\.git/info/refs")
        server.can_push = False
        assert f"can read {server.repository}, but not push" in doctor(server, tmp_path, SSL_CERT_FILE=str(trusted))
        assert server.branches() == ["main"]


@pytest.mark.parametrize("server", [GitLabServer], indirect=True)
def test_a_token_that_cannot_see_its_group_still_tells_the_groups_readers_from_guests(server):
    server.fail("GET", "/groups/", 404, times=100)
    assert using(server.settings(), lambda channel: channel.guests(server.repository)) is None
    server.outside.add("reader")
    assert "(reader)" in using(server.settings(), lambda channel: channel.guests(server.repository))


def test_a_check_names_a_token_that_cannot_list_readers(server):
    server.fail("GET", "/collaborators$|/members/all$", 403)
    with pytest.raises(ChannelError, match="can't list who reads"):
        using(server.settings(), lambda channel: channel.check())


def say(server, text="Hello"):
    async def posted(ref):
        pass

    place = f"{server.repository}#1"
    using(server.settings(), lambda c: c.deliver(Outgoing("m1", c.address_of(place), text, [], None, 0, posted)))


@pytest.mark.parametrize("status", [301, 302, 307, 308])
def test_a_redirected_comment_is_posted_once_and_never_to_another_server(server, status, tmp_path):
    issue = server.open_issue("Moved")
    path = "/api/v3/repositories/1/issues/1/comments" if issue == 1 else "/api/v4/projects/1/issues/1/notes"
    server.fail("POST", "/(comments|notes)$", status, headers={"Location": server.url + path})
    say(server)
    assert [comment["body"] for comment in server.comments(issue)] == ["Hello"]
    with type(server)(tmp_path / "other") as other:
        server.fail("POST", "/(comments|notes)$", status, headers={"Location": other.url + path})
        with pytest.raises(ChannelError, match="another server"):
            say(server)
        assert not other.requests
    server.fail("POST", "/(comments|notes)$", status, headers={"Location": path}, times=100)
    with pytest.raises(ChannelError, match="too many redirects"):
        say(server)


def test_git_follows_a_move_within_its_server_only(server, tmp_path):
    async def fetch(channel):
        old = replace(await channel.remote(server.repository), url=f"{server.url}/{server.repository}.git")
        async with scratch.scratch(old) as repository:
            await repository.on_forge(["fetch"], ["refs/heads/main:refs/heads/main"])
            await repository.push("refs/heads/main", "copy")

    server.name = "moved/store"
    using(server.settings(), fetch)
    assert server.head("copy") == server.head("main")
    with type(server)(tmp_path / "other") as other:
        there = f"{other.url}/{other.name}.git/info/refs?service=git-upload-pack"
        server.fail("GET", "/info/refs$", 301, headers={"Location": there}, times=100)
        with pytest.raises(ChannelError, match="another server"):
            using(server.settings(), fetch)
        assert not other.requests


def test_a_log_is_fetched_from_another_server_without_the_token(server, tmp_path):
    run = server.ci_failure("main")
    with GitHubServer(tmp_path / "storage") as storage:
        storage.logs[1] = "Stored elsewhere"
        server.fail("GET", "/(logs|trace)$", 302, headers={"Location": f"{storage.url}/downloads/1"})
        assert "Stored elsewhere" in using(server.settings(), lambda channel: channel.ci_log(server.repository, run))
        assert server.token not in str(storage.requests)


@pytest.mark.parametrize("moved", [False, True])
def test_opening_a_pull_request_again_finds_ours_and_not_a_forks(server, moved):
    server.name = "moved/store" if moved else server.name
    server.commit("fix", {"a": "1"})

    async def twice(channel):
        first = await channel.open_pull_request(server.repository, "fix", "main", "A fix", "")
        return first, await channel.open_pull_request(server.repository, "fix", "main", "A fix", "")

    if isinstance(server, GitLabServer):  # GitHub's own filter leaves forks out
        server.open_pull("fix", fork=True)
    first, second = using(server.settings(), twice)
    assert (first, first.number) == (second, len(server.pulls()))


def test_a_runs_log_is_that_of_the_jobs_that_count(server):
    def log(run):
        return using(server.settings(), lambda channel: channel.ci_log(server.repository, run))

    assert log(server.ci_failure("main", "Boom")).split("\n\n== more-tests")[0] == "== tests ==\nBoom"
    assert log(server.ci_success("main")) == "No job of this run has failed."
    with pytest.raises(ChannelError, match="a run is named"):
        log("../../1")
    if isinstance(server, GitHubServer):
        server.other_check("main", "failure", "Line too long")
        assert log(f"check-{server.checks[-1]['id']}") == "Lint\n\nLine too long"


@pytest.mark.parametrize("server", [GitHubServer], indirect=True)
def test_a_long_answer_is_split_and_a_retry_repeats_no_part(server):
    issue, refs = server.open_issue("Long"), []
    text = "\n\n".join(f"Paragraph {number} " + "é" * 1000 for number in range(70))

    async def posted(ref):
        refs.append(ref)
        if len(refs) == 1:
            server.fail("POST", "/comments$", 403, "Slow down", {"Retry-After": 7})

    def deliver(channel):
        files = [Attachment("notes.txt", b"A note")]
        return channel.deliver(Outgoing("m1", channel.address_of("acme/shop#1"), text, files, None, len(refs), posted))

    with pytest.raises(ChannelError) as limited:
        using(server.settings(), deliver)
    assert (limited.value.permanent, limited.value.retry_after) == (False, 7)
    using(server.settings(), deliver)
    assert "\n\n".join(c["body"] for c in server.comments(issue)) == f"{text}\n\n`notes.txt`:\n\n```\nA note\n```"


def test_a_gitlab_signing_token_demands_a_fresh_signature():
    secret = "whsec_" + base64.b64encode(b"a key of the tests' own").decode()

    def receive(age=0, signed="[]", **headers):
        at = datetime.now(UTC) - timedelta(seconds=age)
        signature = {"webhook-id": "1", "webhook-timestamp": str(int(at.timestamp()))}
        signature["webhook-signature"] = Webhook(secret).sign("1", at, signed)
        toml = f'[gitlab]\ntoken = "t"\nwebhook_secret = "{secret}"'
        using(toml, lambda channel: channel.receive(Hook(headers or signature, b"[]")))

    with pytest.raises(UnreadableError):  # it is past verification
        receive()
    for wrong in ({"age": 600}, {"signed": "{}"}, {"x-gitlab-token": secret}):
        with pytest.raises(UnverifiedError):
            receive(**wrong)


def test_a_round_looks_at_few_of_many_followed_pull_requests_the_busy_first_and_then_the_rest(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    followed, looked = [Followed("acme/shop", number, 86400) for number in range(1, 30)], []
    followed.append(Followed("acme/shop", 30, 0))

    async def nothing(repository, number, *_):
        looked[-1].add(number)
        for event in ():
            yield event

    async def rounds(channel):
        hub, channel._reconcile, channel._conflict = channel._hub, nothing, nothing
        hub.followed, hub.cursors, hub.accept = (
            AsyncMock(return_value=followed),
            AsyncMock(return_value={}),
            AsyncMock(),
        )
        for _ in range(5):
            looked.append(set())
            assert await channel._round() == []

    with GitHubServer(tmp_path) as server:
        using(server.settings(), rounds)
    assert (30 in looked[0], max(map(len, looked)), looked[-1]) == (True, 10, {30})
    assert sorted(number for each in looked for number in each - {30}) == list(range(1, 30))


@pytest.mark.parametrize(
    ("jobs", "told"),
    [
        ({"jobs": [{"id": 7, "name": "test", "status": "completed", "conclusion": "failure"}]}, "It broke"),  # Gitea's
        ([{"id": 7, "name": "test", "status": "failure"}], "It broke"),  # Forgejo's, from version 16
        (None, "run the check yourself"),
    ],
)
def test_a_log_of_actions_is_read_in_the_shapes_of_gitea_and_forgejo(jobs, told):
    runs = {"workflow_runs": [{"id": 90, "html_url": "https://git.example/acme/shop/actions/runs/3"}]}
    answers = {"runs": {"json": runs}, "runs/90/jobs": jobs and {"json": jobs}, "jobs/7/logs": {"text": "It broke\n"}}

    def answer(request):
        found = answers[request.url.path.partition("/actions/")[2]]
        return httpx.Response(200, **found) if found else httpx.Response(404)

    async def read():
        async with httpx.AsyncClient(transport=httpx.MockTransport(answer)) as http:
            hub = Hub("gitea", Settings(gitea={"url": "https://git.example", "token": "t"}), None, http)
            try:
                return await channel_module("gitea").open_channel(hub).ci_log("acme/shop", "3")
            except ChannelError as error:
                return str(error)

    assert told in asyncio.run(read())
