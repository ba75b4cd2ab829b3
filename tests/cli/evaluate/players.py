"""Scripted models for the scenes. They tell a scene by its words, and take the decision from its label."""

from nightdesk.bench.exchange import pass_over
from nightdesk.bench.model import call
from nightdesk.cli.evaluate import scene

ROUTER, JUDGE = scene.load("router"), scene.load("watchdog")


def words_of(line):
    text = line.ask or line.say or line.report or line.reminder or line.alert or line.ci
    return text.partition(": ")[2] if line.alert or line.ci else text


def scene_of(request):
    if request.role == "watchdog":
        (found,) = (each for each in JUDGE if each.sessions["it"].ask == request.brief)
        return found
    heard = [event["text"] for event in request.events if "trigger" in event]
    heard = [text.replace("\n  ", "\n") for text in heard]
    new = [trigger["text"].replace("\n  ", "\n") for trigger in request.triggers]
    fits = [each for each in ROUTER if all(any(words_of(line) in text for line in each.new) for text in new)]
    if len(fits) > 1:  # talk comes in a later call than a request, or not at all
        fits = [each for each in fits if all(line.say or any(words_of(line) in t for t in heard) for line in each.new)]
    assert len(fits) == 1, heard
    return fits[0]


def sifts(request):
    """Pass over the talk that is to be ignored."""
    idle = {line.say for each in ROUTER for line in each.new if line.want == ["ignore"]}
    return pass_over(request, idle.__contains__)


def wanted_for(found, trigger):
    return next(line.want for line in found.new if words_of(line) in trigger["text"].replace("\n  ", "\n"))


def session_ids(found):
    oldest_first = sorted(found.sessions, key=lambda name: -found.sessions[name].ago)
    return {name: f"s{number}" for number, name in enumerate(oldest_first, 1)}


def right(request, option=0):
    """Take the labelled decision, or another of the right ones."""
    found = scene_of(request)
    if found.verdict:
        return call("verdict", state=found.verdict[0], reason="The steps show it.")
    sessions = session_ids(found)
    text = ", ".join(phrase.split("|")[0] for phrase in found.says) or "Noted."
    calls, together = [], []
    for trigger in request.triggers:
        wanted = wanted_for(found, trigger)
        for act in wanted[0 if found.dispatches else min(option, len(wanted) - 1)].split(" + "):
            if act == "dispatch" and found.dispatches == 1:
                together.append(trigger["trigger"])
            else:
                calls.append(_call(found, trigger, act, sessions, text))
    return calls + [call("dispatch", triggers=together, brief="Look into it.")] * bool(together)


def _call(found, trigger, act, sessions, text):
    (name, _, target), ref = act.partition(" "), trigger["trigger"]
    at = found.says[0].replace(" ", "T") if name == "schedule" and found.says else "2031-03-14T09:00"
    place, _, later = target.partition(" ")
    to = place if place == "me" or place.startswith("member-") else f"#{place}"
    arguments = {
        "ignore": {"triggers": [ref]},
        "dispatch": {"triggers": [ref], "brief": "Look into it."},
        "reply": {"thread": trigger["thread"], "triggers": [ref]}
        | ({} if trigger["kind"] == "report" else {"text": text}),
        "steer": {"session": sessions.get(target), "text": "See this.", "triggers": [ref]},
        "stop": {"session": sessions.get(target), "triggers": [ref]},
        "attach": {"session": sessions.get(target), "triggers": [ref]},
        "schedule": {"text": "As asked.", "at": at, "trigger": ref} | ({"to": to} if target else {}),
        "unschedule": {"schedule": text},
        "remember": {"kind": "preference", "text": "As said.", "trigger": ref},
        "forget": {"memory": "mem1", "trigger": ref},
        "post": {"to": to} | ({"session": sessions.get(later.removeprefix("after "))} if later else {"text": text}),
    }
    return call(name, **arguments[name])


def wrong(request):
    """Take a decision that is well-formed, and that the label does not allow."""
    found = scene_of(request)
    if found.verdict:
        return call("verdict", state="progressing" if found.kind != "slow" else "stuck", reason="A guess.")
    calls = []
    for trigger in request.triggers:
        wanted, ref = " ".join(wanted_for(found, trigger)), trigger["trigger"]
        if "dispatch" not in wanted:
            calls.append(call("dispatch", triggers=[ref], brief="Look into it."))
        else:
            calls.append(
                call("stop", session="s1", triggers=[ref]) if "ignore" in wanted else call("ignore", triggers=[ref])
            )
    return calls


def dispatches(request):
    return [call("dispatch", triggers=[each["trigger"]], brief="Do it.") for each in request.triggers]


def ignores(request):
    return call("ignore", triggers=[each["trigger"] for each in request.triggers])
