"""GitHub's and GitLab's real payloads, and changes to them for what the samples lack."""

import json
from urllib.parse import urlencode

import pytest

from nightdesk.router.channels.base import UnreadableError
from nightdesk.router.channels.github import channel as github
from nightdesk.router.channels.gitlab import channel as gitlab
from tests.support.services.samples import samples

HELLO, TEST = "Codertocat/Hello-World", "gitlab-org/gitlab-test"
SPELLING, README = "Issue: Spelling error in the README file", "Pull request: Update the README"
RIGHT, EMOJI = "You are totally right! I'll get this fixed", "On README.md:265:\nMaybe you should use more emoji"

# The first pattern that a sample matches gives its kind, status, thread and the start of its text, or its drop.
EXPECTED = {
    "github/check_run/*completed.json": ("ci", "success", f"{HELLO}#2", "CI passed: Octocoders-linter"),
    "github/check_run/*completed.1.json": "duplicate",
    "github/check_run/*": "ci_unfinished",
    "github/check_suite/*": "duplicate",
    "github/*/*deleted.json": "deleted",
    "github/issue_comment/atlantis*": ("message", None, "runatlantis/atlantis-tests#1", "###comment body###"),
    "github/issue_comment/*created*": ("message", None, f"{HELLO}#1", f"{RIGHT} right away."),
    "github/issue_comment/*edited*": ("edit", None, f"{HELLO}#1", f"{RIGHT} today."),
    "github/*/*assigned.json": "assigned_to_other",
    "github/issues/*edited*": "unchanged",
    "github/issues/*-opened*": ("message", None, f"{HELLO}#1", SPELLING),
    "github/pull_request/*-opened*": ("message", None, f"{HELLO}#2", README),
    "github/pull_request/*closed*": ("closed", "closed", f"{HELLO}#2", "The pull request was closed"),
    "github/pull_request_review/*submitted*": "empty_review",
    "github/pull_request_review_comment/*created*": ("review", "commented", f"{HELLO}#2", EMOJI),
    "github/pull_request_review_comment/*edited*": ("edit", None, f"{HELLO}#2", EMOJI),
    "github/status/*": ("ci", "success", f"{HELLO}@master:default", "CI passed: default"),
    "github/workflow_job/*failure*": ("ci", "failure", f"{HELLO}@main:CodeQL", "CI failed: CodeQL"),
    "github/workflow_job/*success*": "single_job",
    "github/workflow_run/*completed.json": ("ci", "success", "octo-org/octo-repo@master:test", "CI passed: test"),
    "github/workflow_run/*pull-requests*": ("ci", "success", "octo-org/octo-repo#2", "CI passed: test"),
    "github/workflow_*/*": "ci_unfinished",
    "gitlab/build/gogitlab*": "single_job",
    "gitlab/build/*": "ci_unfinished",
    "gitlab/job/*": "ci_unfinished",
    "gitlab/issue/*": ("message", None, "gitlabhq/gitlab-test#23", "Issue: New API: create/update/delete file\n\nCr"),
    "gitlab/merge_request/*group*": ("closed", "merged", "exm-namespace/example-project!1402", "The pull request"),
    "gitlab/merge_request/*": ("message", None, "gitlabhq/gitlab-test!1", "Pull request: MS-Viewport"),
    "gitlab/note/*merge?request*": ("message", None, f"{TEST}!1", "This MR needs work."),
    "gitlab/note/*issue*": ("message", None, f"{TEST}#17", "Hello world"),
    "gitlab/note/*confidential*": ("message", None, f"{TEST}#17", "Hello world"),
    "gitlab/pipeline/*": ("ci", "success", f"{TEST}!1", "CI passed: pipeline"),
    "*": "unknown_event",
}


def parse(path, payload=None):
    channel = github if path.parts[-3] == "github" else gitlab
    return channel.parse(payload or path.read_bytes(), path.parent.name)


def changed(pattern, **changes):
    """The trigger of a sample with other values. `a__b` is the field b of a."""
    (path,) = samples(pattern)
    payload = json.loads(path.read_bytes())
    for name, value in changes.items():
        *parents, field = name.split("__")
        inner = payload
        for parent in parents:
            inner = inner[parent]
        inner[field] = value
    return parse(path, json.dumps(payload).encode())[-1]


def test_every_sample_gives_its_trigger_or_a_reasoned_drop():
    for path in samples("git*/*/*.json"):
        expected = next(value for pattern, value in EXPECTED.items() if path.match(pattern))
        (trigger,), payload = parse(path), json.loads(path.read_bytes())
        assert not trigger.addressed, path
        if isinstance(expected, str):
            assert trigger.drop == expected, path
            continue
        assert (trigger.kind, trigger.status, trigger.thread, trigger.text[: len(expected[3])]) == expected, path
        login = payload["sender"]["login"] if "sender" in payload else payload["user"]["username"]
        role = "bot" if trigger.kind in ("ci", "closed") else "member"
        assert (trigger.sender, trigger.role, trigger.drop) == (f"{trigger.source}:{login}", role, None), path


COMMENT, INLINE = "github/issue_comment/octokit-created.json", "github/pull_request_review_comment/*created.json"
RUN, JOB = "github/workflow_run/*completed.json", "github/workflow_job/*failure*"


@pytest.mark.parametrize(
    ("body", "addressed", "text"),
    [
        ("@nightdesk /stop", True, "/stop"),
        ("@NightDesk, look\r\nhere", True, "look\nhere"),
        ("Over to @nightdesk.", True, None),
        ("@nightdesk", True, None),
        ("@nightdesk-two and @nightdesk/team and me@nightdesk", False, None),
        ("> @nightdesk fix it\n\nDone by `@nightdesk`", False, None),
    ],
)
def test_a_mention_addresses_us_unless_it_is_quoted(body, addressed, text):
    trigger = changed(COMMENT, comment__body=body)
    assert (trigger.addressed, trigger.text) == (addressed, text or body)


def test_an_inline_reply_belongs_to_its_root_and_may_be_a_command():
    trigger = changed(INLINE, comment__in_reply_to_id=5, comment__body="@nightdesk /stop")
    assert (trigger.text, trigger.address["reply_to"], trigger.number) == ("/stop", "5", 2)
    assert trigger.parents == [changed(INLINE, comment__id=5).ref]


def test_an_edit_has_its_own_key_and_nobody_edits_words_into_anothers_mouth():
    original, edit = changed(COMMENT), changed("github/issue_comment/*edited*")
    assert (edit.ref, edit.key == original.key) == (original.ref, False)
    assert changed("github/issue_comment/*edited*", sender__id=1).drop == "edited_by_other"
    note = {"object_attributes__action": "update", "object_attributes__updated_by_id": 99}
    assert changed("gitlab/note/gogitlab-note_issue*", **note).drop == "edited_by_other"


def test_bots_are_known_by_their_accounts():
    assert changed(COMMENT, comment__user__type="Bot").role == "bot"
    assert changed("gitlab/note/gogitlab-note_issue*", user__username="project_5_bot_1a2b").role == "bot"


def test_a_failed_job_and_its_run_share_a_key_for_each_attempt():
    job = changed(JOB, repository__full_name="octo-org/octo-repo", workflow_job__run_id=289782451)
    run = changed(RUN, workflow_run__conclusion="failure")
    assert job.key == run.key != changed(RUN, workflow_run__conclusion="failure", workflow_run__run_attempt=2).key
    assert (run.address, run.room, run.branch) == (None, run.thread, "master")
    assert run.text.endswith("/actions/runs/289782451\nrun: 289782451")


def test_a_forks_run_has_no_branch_of_ours():
    trigger = changed(RUN, workflow_run__conclusion="failure", workflow_run__head_repository__id=2)
    assert (trigger.branch, trigger.drop) == (None, "fork")
    trigger = changed("gitlab/pipeline/gogitlab*", merge_request__source_project_id=2)
    assert (trigger.branch, trigger.number, trigger.drop) == (None, 1, None)


def test_a_strangers_pull_request_from_our_branch_is_not_ours():
    theirs = {"number": 9, "head": {"repo": {"id": 1}}, "base": {"repo": {"id": 2}}}
    assert changed(RUN, workflow_run__pull_requests=[theirs]).thread == "octo-org/octo-repo@master:test"


def test_a_gitlab_job_fails_its_pipeline_unless_it_may_fail():
    job = changed("gitlab/build/goplayground-job*", build_status="failed", pipeline_id=31, ref="master")
    whole = changed("gitlab/pipeline/gogitlab*", object_attributes__status="failed", merge_request=None)
    assert (job.key, job.thread, job.status) == (whole.key, f"{TEST}@master:pipeline", "failure")
    assert changed("gitlab/build/gogitlab*", build_status="failed", build_allow_failure=True).drop == "allowed_failure"


def test_a_form_encoded_payload_reads_like_json():
    (path,) = samples(COMMENT)
    assert parse(path, urlencode({"payload": path.read_text()}).encode()) == parse(path)


@pytest.mark.parametrize(
    "payload", [b"", b"\xff\xfe{", b"[]", b"7", b"[" * 100_000, b'{"repository": {"id": 1}}'], ids=len
)
@pytest.mark.parametrize("channel", [github, gitlab])
def test_what_is_not_a_payload_is_refused_with_the_cause(channel, payload):
    with pytest.raises(UnreadableError, match=r"not in Git\w+'s format: \S"):
        channel.parse(payload, "issues")
