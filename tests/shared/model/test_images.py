"""Attached images, from `say --file` and the API to the Worker's model."""

import base64
import io
import json
import random

import pytest
from PIL import Image

from nightdesk.bench.model import Failure, call
from nightdesk.shared.base.imports import load_litellm
from nightdesk.shared.base.text import json_line
from nightdesk.shared.db.schema import Step
from nightdesk.shared.model import context, image_encoding, images
from nightdesk.shared.model.context import IMAGE_TOKENS, NO_HISTORY, History, ImageSupport, Reader, Window, project
from nightdesk.shared.model.models import CostEstimator
from nightdesk.shared.model.provider import Provider
from nightdesk.shared.settings.main import Model
from tests.support.scripts import acts, done, play, requests_of, team


def saved(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


RED = saved(Image.new("RGB", (40, 30), "red"))


def attached(name="shot.png", content=RED):
    return {"name": name, "content": base64.b64encode(content).decode()}


def trigger(*numbers):
    return json_line({"trigger": "t1", "text": "Look", "images": {f"{n}.png": f"f{n}" for n in numbers}})


def shown(projection):
    lists = (message["content"] for message in projection.messages if isinstance(message["content"], list))
    return [part["file"] for parts in lists for part in parts if part["type"] == "image"]


@pytest.mark.both_ways
def test_an_attached_image_reaches_the_worker_and_is_stored_once(desk, model, tmp_path):
    def story(request):
        said, _ = yield call("bash", command="cat ~/attachments/*/log.txt")
        yield done(said)

    model.script = team(acts(story))
    files = {"shot.PNG": RED, "log.txt": b"the log", "cut.jpg": RED[:60]}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    said = desk.run("say", "What is wrong?", "--private", *(f"--file={tmp_path / name}" for name in files))
    assert said.stdout == "the log\n", said.stderr
    first, *_, last = requests_of(model, "worker")
    assert first.images == last.images == [RED]
    assert last.messages[: len(first.messages)] == first.messages
    assert first.events[-1]["text"].startswith("Not shown: it is damaged")
    assert not any(request.images for request in requests_of(model, "router"))
    session = desk.trigger(first.triggers[0]["trigger"])["session"]
    steps = json.dumps(desk.get(f"/v1/sessions/{session}/steps"))
    assert "shot.PNG" in steps
    assert attached()["content"] not in steps


@pytest.mark.parametrize("failure", [Failure(400, "Bad content."), Failure(500, "image input is not supported")])
def test_a_provider_that_refuses_an_image_is_asked_without_it_from_then_on(desk, model, failure):
    moves = play(call("stop", job="j0"), done("I can't see it."))
    model.script = team(lambda request: failure if request.images else moves(request))
    desk.say("What is this?", files=[attached()])
    assert desk.hears() == ["I can't see it."]
    refused, first, second = requests_of(model, "worker")
    assert refused.images
    assert first.events[-1]["text"].startswith("Not shown")
    assert second.messages[: len(first.messages)] == first.messages


def test_a_passing_failure_costs_no_image(desk, model):
    answers = iter([Failure(503), done("Red.")])
    model.script = team(lambda request: next(answers))
    desk.say("What is this?", files=[attached()])
    assert desk.hears() == ["Red."]
    assert [request.images for request in requests_of(model, "worker")] == [[RED], [RED]]


def test_files_past_the_limits_are_refused_and_nothing_is_stored(desk, tmp_path):
    causes = {
        "base64": [{"name": "a.png", "content": "not base64!"}],
        "at most 20": [attached()] * 21,
        "limit of 20 MiB": [attached(content=bytes(10 * 2**20 + 1))] * 2,
    }
    for cause, files in causes.items():
        answer = desk.http.post("/v1/triggers", json={"thread": "a", "text": "b", "space": desk.space, "files": files})
        assert answer.status_code == 422
        assert cause in answer.json()["detail"]
    assert not desk.items("/v1/triggers")
    with (tmp_path / "film").open("wb") as film:
        film.truncate(2**32)
    assert "over the limit of 20 MiB" in desk.run("say", "Look", "--file", tmp_path / "film").stderr


def test_a_large_photo_is_made_small_and_upright_and_loses_its_notes():
    exif = Image.Exif()
    exif[0x0112] = 6  # turned by a quarter
    photo = saved(Image.frombytes("RGB", (2000, 1000), random.Random(1).randbytes(6_000_000)), "JPEG", exif=exif)
    content = base64.b64decode(image_encoding.data_url(photo).partition(",")[2])
    image = Image.open(io.BytesIO(content))
    assert len(content) <= image_encoding.SHOWN_BYTES
    assert image.width * image.height <= image_encoding.SHOWN_PIXELS
    assert image.height > image.width
    assert not image.getexif()
    with pytest.raises(images.UnreadableError, match="50 million pixels"):
        image_encoding.data_url(saved(Image.new("1", (8000, 8000))))


@pytest.mark.xdist_group("litellm")
def test_a_model_that_cannot_see_is_told_that_there_is_an_image():
    (message,) = project(NO_HISTORY, trigger(1), Reader("m", image_support=ImageSupport(sees=False)), 9000).messages
    told = json.loads(message["content"].split("\n")[1])
    assert told["file"] == "1.png"
    assert "you can't see images" in told["text"]
    litellm = load_litellm()
    names = {"openai/gpt-4o": True, "openai/gpt-3.5-turbo": False, "openai/unheard-of": True}
    assert {name: Provider(litellm, Model(name=name)).sees for name in names} == names
    assert not Provider(litellm, Model(name="openai/gpt-4o", vision=False)).sees


def test_images_count_in_the_estimate_and_no_text_can_pose_as_one():
    def estimate(events):
        return CostEstimator(100_000).estimate(NO_HISTORY, events).tokens

    posing = json_line({"trigger": "t1", "text": f"\n{trigger(1)}"})
    assert estimate(trigger(1, 2)) - estimate(trigger()) >= 2 * IMAGE_TOKENS
    assert not shown(project(NO_HISTORY, posing, Reader("m", image_support=ImageSupport(sees=True)), 9000))
    assert (
        len(shown(project(NO_HISTORY, trigger(*range(20)), Reader("m", image_support=ImageSupport(sees=True)), 10**5)))
        == 8
    )


@pytest.mark.parametrize("budget", [8000, 10**6])
def test_a_stream_of_images_stays_in_bounds_and_the_newest_is_always_shown(budget):
    steps, window, rebuilt_at, before, rebuilds = [], Window(), 0, [], 0
    for number in range(1, 41):
        kept = [step for step in steps if step.id >= window.start or step is steps[0]]
        projection = project(
            History(kept, True, window, rebuilt_at),
            trigger(number),
            Reader("m", image_support=ImageSupport(sees=True)),
            budget,
        )
        assert len(shown(projection)) * IMAGE_TOKENS < projection.tokens <= budget
        assert len(shown(projection)) <= context.MOST_IMAGES
        assert shown(projection)[-1] == f"f{number}"
        if projection.rebuilt:
            window, rebuilt_at, rebuilds = projection.rebuilt, number * 3 - 1, rebuilds + 1
        else:
            assert projection.messages[: len(before)] == before
        before = projection.messages
        steps.append(Step(id=number * 3 - 2, type="events", content=trigger(number)))
        reply = {"model": "m", "calls": [], "reasoning": {}}
        steps.append(Step(id=number * 3, type="reply", content="Seen.", data=reply))
    assert 0 < rebuilds < 20
