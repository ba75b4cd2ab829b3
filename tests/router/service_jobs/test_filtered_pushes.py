"""Nothing is pushed as plain text where the repository would have encrypted it."""

import pytest

from nightdesk.bench.model import call
from tests.router.service_jobs.test_pull_requests import (
    CHECKOUT,
    IN_SHOP,
    OPEN,
    at,  # noqa: F401 (fixtures)
    commit,
    started,  # noqa: F401 (fixtures)
)
from tests.support.scripts import acts, done, team

pytestmark = pytest.mark.long


def test_a_file_under_a_filter_is_refused_in_any_commit_and_others_are_pushed(at):  # noqa: F811
    at.github.commit("main", {".gitattributes": "*.key filter=git-crypt\n", "old.key": "\0GITCRYPT\0x"})
    before, seen = at.github.branches(), []

    def story(_):
        yield CHECKOUT
        for change in (
            "mkdir sub && echo plain > sub/new.key",
            "echo plain > old.key && git rm -q .gitattributes",
            "echo plain > new.key && git add -A && git commit -qm key && rm new.key",
        ):
            yield commit(change)
            seen.append(((yield OPEN)[0], at.github.branches()))
            yield call("bash", command=f"{IN_SHOP} git reset -q --hard origin/main")
        yield commit("git mv old.key moved.key && echo text > README")
        seen.append(((yield OPEN)[0], None))
        yield done("Done.")

    at.model.script = team(acts(story))
    at.service.say("Add a key")
    at.service.hears(seconds=120)
    assert [("filter git-crypt" in said, branches) for said, branches in seen[:3]] == [(True, before)] * 3
    assert "Opened" in seen[3][0]
