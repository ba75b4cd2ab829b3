"""A session's steps, output and changes, as people see them."""

import html
import re
import secrets
import subprocess

import pytest
from playwright.sync_api import expect

from nightdesk.bench.model import call
from tests.router.changes.test_actions import FILES, fixes, ran
from tests.router.web.dashboard.browsing import HOSTILE, is_usable, link, write
from tests.support.scripts import acts, done, play, route, team, until_file
from tests.support.service import eventually
from tests.support.services.github_server import GitHubServer
from tests.support.sites import Site

pytestmark = pytest.mark.xdist_group("browser")

DOT = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="


def opened(visit, person, path, **options):
    page = visit(link(person), **options)
    page.goto(person.url + path)
    return page


def counted(first, last):
    return "".join(f"{number}\n" for number in range(first, last + 1))


@pytest.mark.both_ways
def test_output_is_read_in_pages_either_way_with_no_secret_and_no_note(desk, model, people):
    # Not random, since a secret spelled in hex can match the numbers. The offsets below count on its 32 characters.
    value, (me, other) = "jklmnoz-JKLMNOZ-zonmlkj-ZONMLKJ_", people
    desk.http.put("/v1/secrets/PAGED", json={"value": value, "spaces": [me.space]}).raise_for_status()
    model.script = team(play(call("start", command=f"seq 9000; echo é $PAGED; {until_file('never', ':')}"), "Waiting."))
    me.reaches(session := me.session_of(me.say("Count")), "waiting")
    job = next(step["content"].split()[1] for step in me.steps(session) if step["type"] == "result")
    route = f"/v1/sessions/{session}/jobs/{job}/output"

    def read(**where):
        return me.http.post(route, params=where).raise_for_status().json()

    whole, pages = (
        f"{counted(1, 9000)}é [secret PAGED]\n",
        [eventually(lambda: "é" in (page := read())["output"] and page)],
    )
    while pages[0]["start"]:
        pages.insert(0, read(before=pages[0]["start"]))
    assert (len(pages), "".join(page["output"] for page in pages)) == (3, whole)
    assert not any(value[at:][:4] in read(after=pages[-1]["size"] - 33 + at)["output"] for at in (0, 5, 27))

    me.http.post(f"/v1/sessions/{session}/stop").raise_for_status()
    pages = [read(after=0)]
    while pages[-1]["end"] < pages[-1]["size"]:
        pages.append(read(after=pages[-1]["end"]))
    assert "".join(page["output"] for page in pages).startswith(whole[:-1])
    assert (other.http.post(route).status_code, me.http.post(f"{route}?after=-1").status_code) == (404, 422)
    desk.http.delete("/v1/secrets/PAGED").raise_for_status()


def test_nothing_that_is_written_for_the_model_is_shown(desk, model, people):
    def story(first):
        yield call("bash", command="seq 9000; exit 3")
        yield call("edit", path="notes.txt", old="absent", new="x")
        yield call("read", path="notes.txt", lines=1)
        yield call("no_such_tool")
        yield done("Looked.")

    moves = (
        call("start", command=f"echo begun; {until_file('never', ':')}"),
        lambda request: call("output", job=request.results[0].split()[1]),
    )
    me, told = people[0], ""
    causes = ["The old text does not occur in notes.txt.", "there is no tool no_such_tool."]
    looked = ["exit 3", "8999\n9000", *causes, "Looked."]
    for worker, shown in ((acts(story), looked), (play(*moves, done("Left.")), ["Left."])):
        model.script = team(worker)
        session = ran(me, "Look")
        page = html.unescape(me.page(f"/sessions/{session}"))
        assert all(text in page for text in shown)
        told += "".join(step["content"] for step in me.steps(session))
        notes = ["offset", "To go on", "Error: ", "exited with code", "Started j", "Your working directory", '"kind"']
        notes += ["It must match exactly", "The tools are"]
        assert [note for note in notes if note in page] == []
    assert [note for note in notes if note not in told] == []


def test_a_refused_connection_is_named_without_the_advice_to_the_model(desk, sandbox_kind, tmp_path):
    if sandbox_kind == "host":
        pytest.skip("only a sandbox refuses connections")
    with Site(tmp_path) as site:
        session = ran(desk, f"curl -so /dev/null --noproxy '' {site.url()}; echo tried")
    steps = (
        desk.page(f"/sessions/{session}").partition('id="steps"')[2].partition("step-command")[2].partition("</li>")[0]
    )
    assert "The sandbox refused a connection: 127.0.0.2" in steps
    assert "[Nightdesk sandbox" not in steps


def test_a_long_session_is_shown_in_pages_that_lose_no_command(desk, model, people):
    model.script = team(
        lambda request: (
            done("All.") if request.step else [call("bash", command=f"echo out-$(({n}))") for n in range(70)]
        )
    )
    me, found = people[0], set()
    path = f"/sessions/{ran(me, 'Count')}"
    pages = [me.page(path)]
    while earlier := re.search(r'href="(\?before=\w+)">Earlier steps', pages[-1]):
        pages.append(me.page(path + earlier[1]))
    for page in pages:
        found.update(re.findall(r"out-(\d+)", page))
    assert (len(pages), found) == (2, set(map(str, range(70))))


def test_output_is_followed_stays_after_a_stop_and_scrolls_back(desk, model, people, visit, screen):
    def router(request):
        asked = request.triggers[0]
        return (
            call("reply", thread=asked["thread"], text="It **was** stopped.")
            if asked["text"] == "Why?"
            else route(request)
        )

    count = f"echo 1; {until_file('go', 'seq 2 9000')}; {until_file('never', ':')}"
    draw = call("bash", command=f"echo {DOT} | base64 -d > dot.png", wait_seconds=60)
    moves = draw, call("read", path="dot.png"), call("report", text="A dot.", files=["dot.png"])
    model.script = team(play(*moves, call("start", command=count), "Waiting."), router)
    desk.space = "team"
    desk.reaches(session := desk.session_of(desk.say("Count", secrets.token_hex(4))), "waiting")
    mine, theirs = (opened(visit, person, f"/sessions/{session}", viewport=screen) for person in people)
    output = mine.locator("[data-output]")
    expect(output).to_have_text("1")
    desk.workspace_file(session, "go").touch()
    expect(output).to_contain_text("9000")
    for picture in ("#steps .step-call img", "#facts img"):
        mine.locator(picture).scroll_into_view_if_needed()
        expect(mine.locator(picture)).to_have_js_property("naturalWidth", 1)

    theirs.get_by_role("button", name="Stop").click()
    expect(mine.locator(".step-command .badge").last).to_have_text("stopped")
    assert output.text_content().startswith(counted(1, 9000))
    mine.reload()
    is_usable(mine)
    expect(output).not_to_contain_text("3000")
    mine.get_by_role("button", name="Show what follows").click()
    expect(output).to_contain_text("3000")
    mine.get_by_role("button", name="Show earlier output").click()
    expect(mine.locator(".gap")).to_have_count(0)
    assert output.text_content().startswith(counted(1, 9000))

    write(mine, "Steer, answer or follow up", "Why?")
    expect(theirs.locator("#steps")).to_contain_text(re.compile(rf"{people[0].name}.*Why\?.*It was stopped", re.DOTALL))


def test_a_diff_is_commented_on_kept_current_downloaded_and_applied(new_service, own_model, visit, screen, tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "notes.txt").write_text("one\ntwo\n")
    name, heard = f"{HOSTILE.replace('/', '')}\u202e.md", []

    def story(first):
        yield call("write", path=name, content=HOSTILE)
        yield call("bash", command="echo three >> notes.txt; seq 20000 > z.txt")
        _, request = yield call("report", text="Is that right?", wait=True)
        heard.append(request.triggers[0]["text"])
        yield call("edit", path="notes.txt", old="three", new="3")
        yield done("Changed.")

    own_model.script = team(acts(story))
    with new_service("--workspace", project) as desk:
        path = f"/sessions/{desk.session_of(desk.say('Count'))}/changes"
        desk.hears()
        assert desk.page(path.removesuffix("/changes")).count("It asks") == 1
        member, operator = (opened(visit, who, path, viewport=screen) for who in (desk.person("member-2"), desk))
        expect(member.locator("#total")).to_contain_text("3 files changed")
        expect(member.locator("#file-0")).to_contain_text(
            re.compile(rf"<U\+202E>\.md.*{re.escape(HOSTILE)}", re.DOTALL)
        )
        assert member.locator("main img, main script").count() == 0
        assert member.locator(".row").count() <= 400
        expect(member.locator("#offers")).to_contain_text("Only the operator")

        for page, row in ((operator, "one"), (member, "three")):
            page.locator("#file-1 .row", has_text=row).get_by_role("button").click()
        operator.get_by_label("Your comment").fill("half typed")
        is_usable(member)
        write(member, "Your comment", "Use a digit")
        expect(operator.locator("#file-1 .row.added code")).to_have_text("3")
        assert re.search(r"notes\.txt:3\s+\+three\s+Use a digit", heard[0])
        expect(operator.locator("#file-1").get_by_label("Your comment")).to_have_value("half typed")
        write(operator, "Your comment", "Keep this")
        expect(member.locator("#file-1 .remark")).to_contain_text("Keep this")

        member.get_by_role("link", name="Last").first.click()
        expect(member.locator(".row").last).to_have_text("2000020000")
        with member.expect_download() as download:
            member.get_by_role("link", name="Download the patch").click()
        subprocess.run(["git", "apply", "--check", download.value.path()], cwd=project, check=True)

        (project / "z.txt").touch()
        operator.get_by_role("button", name="Apply to the workspace").click()
        expect(operator.locator("#apply").get_by_role("alert")).to_contain_text("z.txt: already exists")
        (project / "z.txt").unlink()
        operator.get_by_role("button", name="Apply to the workspace").click()
        expect(operator.locator("#summary .badge")).to_have_text("applied")
        assert ((project / "notes.txt").read_text(), (project / name).read_text()) == ("one\ntwo\n3\n", HOSTILE)


def test_a_pull_request_that_fails_keeps_its_words_and_then_opens(new_service, own_model, visit, tmp_path):
    own_model.script = fixes([])
    with GitHubServer(tmp_path / "github", files=FILES) as github:
        desk = new_service()
        (desk.data / "nightdesk.toml").write_text(github.settings(hooks=False))
        with desk:
            page = opened(visit, desk.person("member-2"), f"/sessions/{ran(desk, 'Fix the totals')}/changes")
            page.get_by_text("Open a pull request", exact=True).click()
            page.get_by_label("Description").press_sequentially("The sign\nwas wrong.")
            is_usable(page)
            github.fail("POST", "/pulls$", 422, "Validation failed")
            page.get_by_role("button", name="Open it").click()
            expect(page.locator("#offers").get_by_role("alert")).to_contain_text("Validation failed")
            page.get_by_role("button", name="Open it").click()
            shown = page.get_by_role("link", name=re.compile(r"Pull request \d+ in")).get_attribute("href")
            (pull,) = github.pulls()
            assert (pull["html_url"], pull["title"]) == (shown, "Fix the totals")
            assert pull["body"].startswith("The sign\nwas wrong.")
