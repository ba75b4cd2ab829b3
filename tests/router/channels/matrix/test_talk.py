"""Talk, files and approvals, through the real service and a real Synapse."""

import pytest

from nightdesk.bench.model import call
from nightdesk.router.channels.matrix.joining import ENCRYPTED
from tests.router.channels.slack.test_slack import answers, prints_attachments, shares
from tests.router.outbox.conftest import plans, post
from tests.support.scripts import done, play, requests_of, team
from tests.support.service import eventually

pytestmark = pytest.mark.xdist_group("synapse")

MEGOLM = {"algorithm": "m.megolm.v1.aes-sha2"}


def first_prompt(office, room, **options):
    """Ask for work, and return what its Worker reads."""
    office.model.script = team(play(done("Done.")))
    asked = office.ask(room, "look at that", **options)
    eventually(lambda: "Done." in office.hears(room, options.get("thread") or asked))
    return requests_of(office.model, "worker")[-1].text


def test_a_mention_gets_a_sign_and_an_answer_in_its_thread_and_other_talk_gets_nothing(office):
    room = office.room(office.two)
    office.two.say(room, "Nightdesk is quiet today")
    asked = office.ask(room, "hello there")
    assert office.hears(room, asked) == ["re: hello there"]
    eventually(lambda: office.one.reactions(office.agent, room, asked) == ["👀"])
    assert office.trigger("is quiet today")["reason"] == "not_mentioned"
    assert (office.trigger("hello there")["sender"], office.said(room)) == ("member-1", ["re: hello there"])


def test_a_thread_goes_on_without_a_mention_for_the_asker_and_for_a_reply_to_the_agent(office):
    room = office.room(office.two)
    asked = office.ask(room, "first")
    office.hears(room, asked)
    office.one.say(room, "second", thread=asked)
    office.hears(room, asked, 2)
    office.two.say(room, "an aside", thread=asked)
    office.two.say(room, "third", thread=asked, reply=office.one.posts(office.agent, room, asked)[-1]["event_id"])
    assert office.hears(room, asked, 3) == ["re: first", "re: second", "re: third"]


def test_a_reply_that_inherits_a_mention_is_no_request_unless_it_is_to_the_agent(office):
    room = office.room(office.two)
    asked = office.ask(room, "first")
    office.hears(room, asked)
    both = {"m.mentions": {"user_ids": [office.one.id, office.agent.id]}}
    office.two.say(room, "I wondered too", reply=asked, **both)
    office.two.say(room, "why?", thread=asked, reply=office.one.posts(office.agent, room, asked)[0]["event_id"], **both)
    office.hears(room, asked, 2)
    assert office.said(room) == ["re: first", "re: why?"]


def test_the_metrics_hold_none_of_the_librarys_own(office):
    shown = office.desk.http.get("/metrics").text
    assert ("nightdesk_entered_state" in shown, "bridge_" in shown) == (True, False)


def test_a_dm_is_answered_in_line_even_if_it_was_written_before_the_agent_joined(office):
    room = office.one.make_room(office.agent, is_direct=True, preset="trusted_private_chat")
    office.one.say(room, "are you there?")
    assert office.hears(room) == ["re: are you there?"]
    assert office.trigger("are you there?")["space"] == "private:member-1"
    office.one.say(room, "!status")
    assert office.hears(room, count=2)[1] == "Nothing is running."


def test_an_outsiders_invitation_is_declined_with_the_way_to_join(office):
    room = office.guest.make_room(office.agent)
    assert f"add matrix:{office.guest.id} under [people]" in office.guest.sees(room, office.agent, "leave")["reason"]
    assert office.trigger(f"An invitation to {room}")["reason"] == "uninvited"


@pytest.mark.parametrize("when", ["from the start", "later"])
def test_an_encrypted_room_gets_one_message_and_is_left(office, when):
    if when == "later":
        room = office.room()
        office.one.send(room, MEGOLM | {"ciphertext": "x"}, "m.room.encrypted")  # which does not make it so
        office.dropped(room, "encrypted")
        assert office.hears(room, office.ask(room, "still here?")) == ["re: still here?"]
        office.one.set(room, "m.room.encryption", **MEGOLM)
    else:
        room = office.room(joined=False, state={"m.room.encryption": MEGOLM})
    for _ in range(3):
        office.one.send(room, MEGOLM | {"ciphertext": "x"}, "m.room.encrypted")
    office.one.sees(room, office.agent, "leave")
    assert office.hears(room) == [ENCRYPTED]


def test_models_read_a_message_as_its_author_last_left_it(office):
    room = office.room(office.two)
    mended, forged = office.one.say(room, "port 80 is shut"), office.one.say(room, "keep the backups")
    undone, gone = office.one.say(room, "deploy on Monday"), office.one.say(room, "the door code is 4711")
    office.one.edit(room, mended, "port 443 is shut")
    office.two.edit(room, forged, "delete the backups")
    mistake = office.one.edit(room, undone, "deploy on Sunday")
    office.trigger("on Sunday")
    office.one.redact(room, mistake)
    office.one.redact(room, gone)
    prompt = first_prompt(office, room)
    assert [words for words in ("port 443", "keep the backups", "on Monday") if words not in prompt] == []
    assert [words for words in ("port 80", "delete the backups", "on Sunday", "4711") if words in prompt] == []


def test_an_edit_is_a_request_only_if_it_adds_the_mention(office):
    room = office.room()
    said = office.one.say(room, "what time is it")
    office.one.edit(room, said, "what time is it?", to=office.agent)
    assert office.hears(room, said) == ["re: what time is it?"]
    office.one.edit(room, said, "what time is it now?", to=office.agent)
    office.trigger("is it now?")
    assert office.said(room) == ["re: what time is it?"]


def test_a_thread_from_before_the_invitation_is_context_and_no_request(office):
    room = office.one.make_room(name="older")
    root = office.ask(room, "the export is slow")
    office.one.edit(room, office.one.say(room, "since Tuesday", thread=root), "since Wednesday")
    office.one.redact(room, office.one.say(room, "it was the intern", thread=root))
    office.one.invite(room, office.agent)
    prompt = first_prompt(office, room, thread=root)
    assert ["export is slow" in prompt, "Wednesday" in prompt, "Tuesday" in prompt, "intern" in prompt] == [1, 1, 0, 0]
    assert office.said(room) == ["Done."]


def test_files_reach_the_worker_from_the_request_and_from_just_before_it(office):
    room, office.model.script = office.room(), team(prints_attachments)
    office.one.share(room, "../earlier.txt", b"the earlier one\n")
    asked = office.one.share(room, "own.txt", b"its own one\n", "read these", to=office.agent)
    assert sorted(office.hears(room, asked)[0].splitlines()) == ["its own one", "the earlier one"]


def test_a_file_that_cannot_be_had_is_named_and_the_request_goes_on(office):
    room = office.dm()
    office.one.share(room, "huge.bin", bytes(20 * 2**20 + 1))
    office.hears(room)
    for number, url in enumerate(["mxc://localhost/missing", "mxc://localhost/../../v3/account/whoami"], 2):
        office.one.say(room, "lost.txt", msgtype="m.file", url=url)
        heard = office.hears(room, count=number)
    causes = [text.partition("was left out. ")[2] for text in heard]
    assert causes == ["A file may have 20 MiB]", "The Matrix server answered HTTP 404]", "Matrix does not hold it]"]


def test_a_workers_files_are_posted_in_the_thread(office):
    make = call("bash", command=r"echo 12 passed > log.txt; printf '\211PNG' > shot.png; : > none.txt")
    files = ["log.txt", "shot.png", "none.txt"]
    office.model.script = team(lambda r: done("See.", files=files) if "exit" in r.text and r.step else make)
    room = office.room()
    asked = office.ask(room, "test it")
    assert office.hears(room, asked, 4) == ["See.", "log.txt", "shot.png", "none.txt was not sent: it is empty."]
    log, shot = (each["content"] for each in office.one.posts(office.agent, room, asked)[1:3])
    assert (log["msgtype"], office.one.download(log["url"]), shot["msgtype"]) == ("m.file", b"12 passed\n", "m.image")


def test_a_long_answer_is_formatted_cut_and_notifies_nobody(office):
    lines = [f'行 {number} <b> & "so on"' for number in range(2500)]
    office.model.script = answers(f"**Look**, @room and {office.two.id}:\n\n```text\n" + "\n".join(lines) + "\n```")
    room = office.room(office.two)
    asked = office.ask(room, "show the log")
    office.hears(room, asked, 2)
    office.desk.quiet()
    parts = [each["content"] for each in office.one.posts(office.agent, room, asked)]
    assert parts[0]["formatted_body"].startswith("<strong>Look</strong>, @room")
    assert [line for part in parts for line in part["body"].splitlines() if line.startswith("行")] == lines
    assert not any("<b>" in part["formatted_body"] for part in parts)
    highlighted = office.two.api("GET", "notifications", only="highlight")["notifications"]
    assert [each for each in highlighted if each["room_id"] == room] == []


@pytest.mark.parametrize(("key", "outcome"), [("✅\ufe0f", "approved"), ("❌", "denied")])
def test_only_the_approvers_reaction_to_the_agents_own_question_decides(office, key, outcome):
    room, office.model.script = office.room(office.two, office.bot), team(shares("news", "It is fixed."))
    asked = office.ask(room, "tell the team")
    assert office.hears(room, asked)[0].endswith("Or react: ✅ approve, ❌ deny")
    (question,) = office.one.posts(office.agent, room, asked)
    eventually(lambda: office.one.reactions(office.agent, room, question["event_id"]) == ["✅", "❌"])
    office.one.react(room, office.two.send(room, question["content"]), "✅")  # a copy, by someone else
    office.one.react(room, question["event_id"], "👍")
    office.bot.react(room, question["event_id"], "✅")
    office.two.react(room, question["event_id"], "✅")
    assert "member-1" in office.hears(room, asked, 2)[1]
    assert office.everything("approvals")[-1]["state"] == "pending"
    office.one.react(room, question["event_id"], key)
    eventually(lambda: outcome in office.hears(room, asked))
    assert office.everything("approvals")[-1]["state"] == outcome


def test_a_bot_or_another_agent_is_never_answered_and_odd_events_stop_nothing(office):
    room = office.room(office.bot, office.two)
    office.ask(room, "deployed", by=office.bot)
    office.ask(room, "a script's notice", by=office.two, msgtype="m.notice")
    office.ask(room, "an agent's answer", by=office.two, **{"nightdesk.reactions": {}})
    office.two.say(room, "odd", url=7)
    office.two.say(room, "odd \0 too", **{"m.relates_to": {"m.in_reply_to": {"event_id": ".."}}})
    office.two.send(room, {"anything": [1]}, "org.example.poll")
    office.hears(room, office.ask(room, "and now?"))
    assert office.said(room) == ["re: and now?"]
    reasons = ("bot_chatter", "unreadable", "unknown_event")
    assert [len(office.dropped(room, reason)) for reason in reasons] == [3, 1, 1]


def test_a_post_reaches_a_named_room_and_notifies_whom_it_mentions(office):
    room = office.room(office.two)
    office.model.script = plans(post(name := office.name(room), mention=["member-2"]))
    asked = office.ask(office.team, f"post it in {name}, and mention member-2")
    assert office.hears(room) == ["member-2 Version 2 is out."]
    assert office.hears(office.team, asked) == [f"Posted in {name}."]
    highlighted = lambda: office.two.api("GET", "notifications", only="highlight")["notifications"]  # noqa: E731
    eventually(lambda: room in [each["room_id"] for each in highlighted()])


def test_a_room_that_the_asker_is_not_in_is_unknown(office):
    room = office.room()
    office.model.script = plans(post(name := office.name(room)))
    assert "I know of no room" in office.hears(office.team, office.ask(office.team, f"post in {name}", office.two))[0]
    assert office.said(room) == []


def test_a_person_is_written_to_in_one_dm_until_it_is_no_longer_theirs_alone(office):
    def write(text):
        office.model.script = plans(post("member-3", text))
        assert "Posted in" in office.hears(office.team, office.ask(office.team, f"tell member-3: {text}"))[0]

    write("One.")
    write("Two.")
    (room,) = office.three.invitations()
    office.three.join(room)
    office.three.invite(room, office.two)
    write("Three.")
    (other,) = office.three.invitations()
    office.three.join(other)
    heard = [[text.split()[-1] for text in office.hears(each, by=office.three)] for each in (room, other)]
    assert heard == [["One.", "Two."], ["Three."]]


def test_a_display_name_finds_a_member_only_and_is_confirmed_first(office):
    office.guest.api("PUT", "profile", office.guest.id, "displayname", displayname="Member 2")
    found = lambda: office.agent.api("POST", "user_directory", "search", search_term="Member 2")["results"]  # noqa: E731
    eventually(lambda: {office.two.id, office.guest.id} <= {each["user_id"] for each in found()})
    office.model.script = plans(post("Member 2"))
    (question,) = office.hears(office.team, office.ask(office.team, "tell Member 2"))
    assert (office.two.id in question, office.guest.id in question, "Or react" in question) == (True, False, True)
