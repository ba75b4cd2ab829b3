"""From an issue to a merge, on a real Gitea with its webhooks and real git. Only the models are scripted."""

import re

import pytest

from nightdesk.bench.model import call
from tests.support.scripts import acts, done, requests_of, team
from tests.support.service import client, eventually

pytestmark = pytest.mark.xdist_group("gitea")

SHOP = "acme/journey"
FILES = {"total.sh": "echo $(($1 - $2))\n", "test.sh": '[ "$(sh total.sh 2 3)" = 5 ] && echo passed || echo failed\n'}
PUSH = call("open_pull_request", repository=SHOP)
SHOT = r"printf '\211PNG\r\n\032\n a picture' > ~/after.png"


def commit(command, message):
    return call("bash", command=f"{command} && git add -A && git commit -qm '{message}' && sh test.sh")


def test_issue_fix_pull_request_two_inline_comments_a_failed_status_a_conflict_and_the_merge(
    gitea, new_service, own_model
):
    shop, seen, service = gitea.repository("journey", files=FILES), {}, new_service()
    shop.api("POST", "/labels", name="bug", color="#ff0000")

    def story(first):
        seen["issue"], _ = yield call("issues", repository=SHOP, query="#1")
        yield call("checkout", repository=SHOP)
        seen["test"], _ = yield commit(f"{SHOT} && printf '# Adds\\necho $(($1 + $2))\\n' > total.sh", "Add, fixes #1")
        wishes = {"draft": True, "labels": ["Bug"], "reviewers": ["reviewer"], "images": ["~/after.png"]}
        opened, _ = yield call("open_pull_request", repository=SHOP, title="Add", body="Fixes #1", **wishes)
        _, request = yield done(opened)

        comment, other = request.triggers
        yield commit("sed -i 's/Adds/Adds two numbers/' total.sh", "Say more")
        yield call("open_pull_request", repository=SHOP, title="Add, don't subtract", draft=False)
        seen["report"], _ = yield call("report", text="An answer for whom?")
        yield call("comment", repository=SHOP, on=other["trigger"], text="Yes, also below zero.")
        yield call("comment", repository=SHOP, on=comment["trigger"], text="I said more.")
        _, request = yield done("Both are answered.")

        (seen["failure"],) = request.triggers
        yield commit("echo 'Adds two numbers.' > README.md", "Add a README")
        yield PUSH
        _, request = yield done("CI should pass now.")

        (seen["conflict"],) = request.triggers
        seen["merge"], _ = yield call("bash", command="git fetch -q && git merge origin/main")
        yield commit("printf '# Adds two numbers\\necho \"$(($1 + $2))\"\\n' > total.sh", "Merge main")
        seen["pushed"], _ = yield PUSH
        yield done("The conflict is resolved.")

    def rests(after):
        eventually(lambda: after in seen and service.get("/v1/sessions/s1")["waiting_for"] == "review")
        service.quiet()

    own_model.script = team(acts(story))
    (service.data / "nightdesk.toml").write_text(shop.settings(poll_seconds=1))
    with service:
        shop.send_hooks(f"{service.url}/hooks/gitea")
        issue = shop.open_issue("Totals are wrong", "@nightdesk 2 and 3 make -1", by="member-2")
        (answer,) = eventually(lambda: shop.comments(issue))
        (pull,) = shop.pulls()
        number, branch, heads = pull["number"], pull["head"]["ref"], [pull["head"]["sha"]]
        assert "> Totals are wrong" in seen["issue"]
        assert (seen["test"].strip(), answer["body"]) == ("passed", f"Opened {pull['html_url']}")
        assert (pull["title"], pull["draft"], pull["labels"][0]["name"]) == ("WIP: Add", True, "bug")
        assert [user["login"] for user in pull["requested_reviewers"]] == ["reviewer"]
        assert pull["body"].startswith(f"Fixes #1\n\nRequested by Member-2 in {SHOP}#1.\n\n![after.png](")
        picture = client(token=gitea.tokens["reviewer"]).get(re.search(r"\((http.*)\)", pull["body"])[1])
        assert picture.content.endswith(b"a picture")
        rests("test")

        shop.review(number, ("total.sh", 1, "Say what it adds"), ("total.sh", 2, "Does it take negatives?"))
        eventually(lambda: len(shop.review_comments(number)) == 2)
        rests("report")
        answers = {each["position"]: each["body"] for each in shop.review_comments(number)}
        assert answers == {1: "I said more.", 2: "Yes, also below zero."}
        assert "different threads" in seen["report"]
        assert (shop.pull(number)["title"], shop.pull(number)["draft"]) == ("Add, don't subtract", False)
        heads.append(shop.head(branch))

        shop.status(branch, "failure", "README.md is missing")
        rests("failure")
        assert "README.md is missing" in seen["failure"]["text"]
        heads.append(shop.head(branch))
        shop.status(branch, "success")

        shop.commit("main", {"total.sh": 'echo "$(($1 - $2))"\n'}, "Quote the total")
        rests("pushed")
        assert seen["conflict"]["kind"] == "conflict"
        assert "CONFLICT" in seen["merge"]
        shop.merge(number)
        assert "was merged" in service.reaches("s1", "done")["result"]
        service.quiet()

        eventually(lambda: shop.api("GET", f"/issues/{issue}")["state"] == "closed")
        history = shop.git("rev-list", shop.head("main")).split()
        assert (len(set(heads)), set(heads) <= set(history)) == (3, True)
        assert shop.git("show", "origin/main:total.sh") == '# Adds two numbers\necho "$(($1 + $2))"'
        ours = shop.git("log", "--author=nightdesk@", "--format=%(trailers:key=Co-authored-by)", "origin/main")
        assert ours.split("\n\n") == ["Co-authored-by: Member-2 <member-2@noreply.localhost>"] * 4
        assert (len(shop.comments(issue)), shop.comments(number), len(shop.pulls())) == (1, [], 1)
        assert [trigger["kind"] for trigger in service.items("/v1/triggers")].count("conflict") == 1
        assert not [request for request in requests_of(own_model, "worker") if shop.token in request.text]
