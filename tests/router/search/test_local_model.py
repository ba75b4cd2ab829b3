"""A real embedding model from the hub, in the real service. It is the smallest, which knows only English."""

import json
import os
from pathlib import Path

import numpy as np
import onnxruntime
import psutil
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from nightdesk.bench.model import call
from nightdesk.router.search.meaning.bert import Bert
from nightdesk.router.search.meaning.embedders import FILES
from nightdesk.shared.domain.history import recalled
from tests.cli.setup.test_doctor import doctor, findings
from tests.support.scripts import done, requests_of, route, team
from tests.support.service import eventually
from tests.support.services.embedding_server import EmbeddingServer

pytestmark = pytest.mark.long

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TALK = ["Lunch is at noon today", "We postponed the launch until spring", "The printer on floor two is jammed"]


@pytest.fixture(scope="module")
def folder():
    try:
        return {name: Path(hf_hub_download(MODEL, name)) for name in FILES}["config.json"].parent
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"{MODEL} can't be downloaded: {error}")


def test_our_graph_gives_the_vectors_of_the_models_published_onnx_export(folder):
    ours, theirs = (
        Bert(*map(folder.joinpath, FILES)),
        onnxruntime.InferenceSession(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")),
    )
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    for text in (*TALK, "ok", " ".join(TALK * 4)):
        ids = np.array([tokenizer.encode(text).ids])
        states = theirs.run(None, {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0})[0]
        expected, found = states[0].mean(axis=0), ours.embed(text)
        assert expected @ found / np.linalg.norm(expected) / np.linalg.norm(found) > 0.95
    assert len(ours.embed("word " * 5000)) == 384


@pytest.mark.both_ways
def test_the_router_and_workers_recall_and_are_given_memories_by_meaning(new_either, own_model, folder):
    def found(request):
        return [part for part in recalled.parts(request.results[0])[1:] if not part["id"].startswith("mem")]

    def router(request):
        first = request.triggers[0]
        if first["kind"] == "report":
            return route(request)
        if not first["addressed"]:
            return "Nothing."
        if first["thread"] == "work":
            return call("dispatch", triggers=[first["trigger"]], brief="Book a flight abroad")
        if not request.results:
            return call("recall", query="release was delayed")
        return call("reply", thread=first["thread"], text=found(request)[0]["text"])

    def worker(request):
        return done(found(request)[0]["text"]) if request.step else call("recall", query="paper stuck, copier broken")

    def shown(request):
        return [event["text"] for event in request.events if event.get("kind") == "memory"]

    facts = ["Marta is allergic to peanuts", "Air travel goes through our agency"]  # the oldest, and in other words
    own_model.script = team(worker, router)
    with new_either(models__embedding=f"local/{folder}") as desk:
        for text in TALK:
            desk.settled(desk.say(text, text, addressed=False))
        for text in (*facts, *(f"Shelf {number} holds spare cables" for number in range(60))):
            desk.http.post("/v1/memories", json={"text": text}).raise_for_status()
        eventually(lambda: (now := desk.get("/v1/search", q="ready"))["by_meaning"] and not now["indexing"])
        assert desk.get("/v1/search", q="midday meal")["items"][0]["text"] == TALK[0]

        desk.say("Which snacks would make somebody ill?")
        assert desk.hears() == [TALK[1]]
        assert facts[0] in shown(requests_of(own_model, "router")[-2])

        desk.say("Do that", "work")
        assert desk.hears("work") == [TALK[2]]
        assert facts[1] in (given := shown(requests_of(own_model, "worker")[0]))
        assert len(given) < 40


def test_a_store_from_before_is_embedded_and_only_then_is_the_model_downloaded_and_loaded(
    new_service, own_model, folder
):
    def is_loaded(desk):
        return any("onnxruntime" in each.path for each in psutil.Process(desk.process.pid).memory_maps())

    def service(**settings):
        made = new_service(cold=True, **settings)
        made.env |= {"HF_HOME": str(made.data / "hub")}
        return made

    own_model.script = lambda request: "Nothing."
    with service(name="idle", models__embedding=f"local/{MODEL}") as idle:
        assert not is_loaded(idle)
        assert not (idle.data / "hub").exists()
    with service() as desk:
        said = desk.settled(desk.say(TALK[1], addressed=False))["id"]
        assert desk.get("/v1/search", q="release delayed") == {"items": [], "indexing": False, "by_meaning": False}
        assert not is_loaded(desk)
    with service(models__embedding=f"local/{MODEL}") as desk:
        eventually(lambda: is_loaded(desk))
        assert eventually(lambda: desk.get("/v1/search", q="release delayed")["items"])[0]["id"] == said


def test_the_model_goes_to_the_data_folder_of_a_service_that_may_not_use_its_home(new_service, own_model, tmp_path):
    (home := tmp_path / "home").touch()  # root may read any folder, but can't look into a file
    own_model.script = lambda request: "Nothing."
    desk = new_service(cold=True, models__embedding=f"local/{MODEL}")
    desk.env |= {"HOME": str(home)}
    with desk:
        desk.settled(desk.say(TALK[1], addressed=False))
        eventually(lambda: "words alone" in desk.log or desk.get("/v1/search", q="ready")["by_meaning"])
        assert "words alone" not in desk.log
        assert list(desk.data.glob("models/**/model.safetensors"))


def test_doctor_tries_the_embedding_model_and_downloads_nothing(tmp_path, folder):
    def says(model):
        env = {"HF_HOME": str(tmp_path / "hub")}
        return findings(doctor(tmp_path, "--json", env=env, models__embedding=model, sandbox__kind="host"))["embedding"]

    assert "tells like from unlike, in 384" in says(f"local/{folder}")
    assert says(f"local/{MODEL}").startswith(f"ok: The hub has {MODEL}. The service downloads it (9")
    assert not list(tmp_path.rglob("*.safetensors"))
    assert says(f"local/{tmp_path}/none").startswith("fault: local/")
    with EmbeddingServer() as server:
        assert says(json.dumps(server.model())).startswith("ok: openai/text-embedding-3-small tells")
        assert "Incorrect API key" in says(json.dumps(server.model(api_key="a-wrong-key")))
