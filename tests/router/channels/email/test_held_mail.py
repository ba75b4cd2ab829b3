"""Mail that is held in a public space, in the name of someone who is a member now."""

from nightdesk.router.channels.email import held_mail, parsing
from nightdesk.router.intake import pipeline, release
from nightdesk.shared.db.schema import File, Message, Thread, Trigger
from nightdesk.shared.settings.channels import Email
from tests.promises.test_state_machine import SETTINGS
from tests.router.intake.test_threads import HOME, deliver
from tests.support.services.mail_servers import AGENT, MEMBER, SERVER, mail


def test_a_members_held_mail_moves_to_their_space_with_its_files_and_its_notice(world):
    unlisted = parsing.Mailbox(Email(address=AGENT, authserv_id=SERVER), {}.get)
    for sender, word in ((MEMBER.replace("@", "+tag@"), "salary"), ("stranger@example.com", "offer")):
        raw = mail(word, sender=sender, subject=word, proven=False, files={word: b"x"})
        world.write(pipeline.accept, parsing.trigger(raw, unlisted), SETTINGS)
    for _ in range(2):
        world.write(held_mail.move, {MEMBER: "member-1"}.get)
    rows = [row for table in (Thread, Trigger, File, Message) for row in world.rows(table)]
    spaces = {word: {row.space for row in rows if word in str(vars(row))} for word in ("salary", "offer")}
    assert spaces == {"salary": {"private:member-1"}, "offer": {"team", "public:email/unverified:stranger@example.com"}}
    sent = {"salary" in parcel.text: parcel.to for parcel in deliver(world)}
    assert (sent[True].address["to"], sent[False]) == (MEMBER, HOME)
    assert world.write(release.as_request, "t1", "member-1", None).space == "private:member-1"
