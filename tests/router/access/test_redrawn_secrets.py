"""A secret stays masked when a program draws over it, or colours a part of it."""

from tests.promises.test_secrets import MASK
from tests.support.scripts import run_and_report, team


def test_what_redrawing_leaves_of_a_secret_is_masked(desk, model):
    value = "k7Qm2xVb9RtL4w"  # no letter repeats, so no piece of it runs from one line into the next
    desk.http.put("/v1/secrets/TOKEN", json={"value": value, "spaces": [desk.space]}).raise_for_status()
    command = r"""printf '%s\rdone \n' $TOKEN; printf '%s\b\b\b\b\033[K\n' $TOKEN
        printf '%s\033[31m%s\033[0m\n' ${TOKEN:0:7} ${TOKEN:7}"""
    model.script = team(run_and_report)
    desk.say(command)
    assert desk.hears() == [f"done {MASK}\n{MASK}\n{MASK}"]
