"""Makes a scene's lines into triggers, as the channels of a small team's service would."""

import hashlib
import json
from dataclasses import replace
from datetime import UTC, datetime

from nightdesk.cli.evaluate.scene import Line, Scene
from nightdesk.router.channels.alerts import channel as alerts
from nightdesk.router.intake.incoming import Incoming
from nightdesk.shared.base import spaces
from nightdesk.shared.settings import channels
from nightdesk.shared.settings.channels import OPEN, Policy
from nightdesk.shared.settings.main import Settings, Watchdog

NOW = datetime(2031, 3, 11, 14, 20, tzinfo=UTC).timestamp()  # a Tuesday
CHAT, FORGE, REPOSITORY = "slack", "github", "acme/shop"
_PUBLIC_REPOSITORY = "acme/shop-sdk"

# Made without validation, which would read the user's environment.
SETTINGS = Settings.model_construct(
    people={f"member-{number}": [f"{CHAT}:U0{number}"] for number in range(1, 7)},
    github=channels.GitHub(
        token="unused",
        repositories={
            REPOSITORY: channels.Repository(mode="proactive"),
            _PUBLIC_REPOSITORY: channels.Repository(**OPEN.model_dump()),
        },
    ),
    watchdog=Watchdog(judge_seconds=1),  # so that a scene's session is always due
)


def space_of(place: str, person: str) -> str:
    room = place.partition("/")[0]
    if room == "issues":
        return spaces.public_space(FORGE, _PUBLIC_REPOSITORY)
    return f"private:{person}" if room == "dm" else spaces.TEAM


def channel_of(name: str) -> str:
    """Return the chat's id for a room, or for a member's direct messages."""
    return f"{'D' if name in SETTINGS.people else 'C'}0{_number(name):08X}"


def incoming(scene: Scene, line: Line, label: str, now: float) -> Incoming:
    """Return the line's trigger. Lines that have the same label in the same room share a thread."""
    if line.alert:
        return _alert(line, line.alert, now)
    if line.ci:
        return _failed_run(scene, line.ci)
    room, space = line.place.partition("/")[0], space_of(line.place, line.by)
    text, addressed = line.ask or line.say or line.reminder or "", not line.say
    said = Incoming(CHAT, space, "", line.by, line.role, text, addressed, name=scene.people.get(line.by))
    said = replace(said, kind="reminder" if line.reminder else "message")
    number = _number(scene.name, room, label)
    if room == "issues":
        issue, sender = 100 + number % 800, line.by if line.role == "member" else f"{FORGE}:{line.by}"
        said = replace(said, source=FORGE, sender=sender, thread=f"{_PUBLIC_REPOSITORY}#{issue}")
        address = {"repository": _PUBLIC_REPOSITORY, "number": issue, "public": True}
        return replace(said, room=_PUBLIC_REPOSITORY, room_name=_PUBLIC_REPOSITORY, address=address)
    channel = channel_of(line.by if room == "dm" else room)
    stamp = f"{NOW - 86400 + number % 80000:.0f}.{number % 997:06}"
    return replace(
        said,
        thread=f"{channel}/{stamp}",
        room=channel,
        room_name=None if room == "dm" else f"#{room}",
        policy=Policy(mode=scene.rooms.get(room, "proactive")),
        address={"channel": channel, "thread_ts": stamp, "space": space},
    )


def _alert(line: Line, text: str, now: float) -> Incoming:
    name, _, summary = text.partition(": ")
    labels, annotations = {"alertname": name, "severity": line.severity}, {"summary": summary}
    status, at = "resolved" if line.resolved else "firing", f"{datetime.fromtimestamp(now, UTC):%Y-%m-%dT%H:%M:%SZ}"
    alert = {"status": status, "labels": labels, "annotations": annotations, "startsAt": at, "endsAt": at}
    group = {"status": status, "alerts": [alert], "groupLabels": {"alertname": name}}
    payload = group | {"commonLabels": labels, "commonAnnotations": annotations}
    return alerts.parse(json.dumps(payload).encode())[0]


def _failed_run(scene: Scene, text: str) -> Incoming:
    run, _, detail = text.partition(": ")
    branch, _, workflow = run.partition(":")
    thread, commit = f"{REPOSITORY}@{run}", hashlib.sha256(f"{scene.name} {text}".encode()).hexdigest()[:40]
    words = f"CI failed: {workflow} in {REPOSITORY}, on {branch} at {commit[:12]}\n{detail}"
    failed = Incoming(FORGE, spaces.TEAM, thread, f"{FORGE}:ci", "bot", words, False, "ci", status="failure")
    failed = replace(failed, room=thread, room_name=REPOSITORY, repository=REPOSITORY, branch=branch, commit=commit)
    return replace(failed, policy=Policy(mode=scene.rooms.get(REPOSITORY, "proactive")))


def _number(*words: str) -> int:
    return int.from_bytes(hashlib.sha256(" ".join(words).encode()).digest()[:4])
