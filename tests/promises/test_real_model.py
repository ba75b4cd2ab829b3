"""`make test-model`: the whole service on a real model, which has to read real files to answer.

The model comes from your environment, as for `nightdesk up`: a provider's key, or NIGHTDESK_MODELS__* variables.
Each trajectory is printed. The answers are random, so no model can know or guess them.
"""

import os
import random

import pytest

from tests.support.service import Service

pytestmark = [pytest.mark.model, pytest.mark.timeout(0)]

SECONDS = int(os.environ.get("MODEL_TEST_SECONDS", "900"))
REPEATS = int(os.environ.get("MODEL_TEST_REPEATS", "1"))


def read_a_file(folder, number):
    (folder / "version.txt").write_text(f"7.{number}\n")
    return "What version number is written in the file version.txt?", f"7.{number}"


def count_lines(folder, number):
    (folder / "orders.csv").write_text("".join(f"order,{line}\n" for line in range(number)))
    return "Run `wc -l orders.csv` and tell me the number of lines.", str(number)


def find_a_setting(folder, number):
    (folder / "config").mkdir()
    (folder / "config" / "server.ini").write_text(f"[server]\nhost = example.com\nport = {number + 8000}\n")
    return "Which port does the server use? It is set somewhere in our project's files.", str(number + 8000)


@pytest.mark.parametrize("repeat", range(REPEATS))
@pytest.mark.parametrize("case", [read_a_file, count_lines, find_a_setting])
def test_a_request_about_real_files_is_dispatched_run_and_answered(tmp_path, case, repeat):
    (project := tmp_path / "project").mkdir()
    request, answer = case(project, random.randint(111, 999))
    own = {k: v for k, v in os.environ.items() if k.endswith("_API_KEY") or k.startswith("NIGHTDESK_MODELS__")}
    with Service(tmp_path / "data", "--workspace", project, env=own, worker__max_steps=8) as service:
        status = service.get("/v1/status")
        assert status["ready"], " ".join(status["problems"])
        try:
            said = service.run("say", request, timeout=SECONDS)
        finally:
            sessions = service.items("/v1/sessions")
            steps = [step for session in sessions for step in service.steps(session["id"])]
            for step in sorted(service.items("/v1/router/steps") + steps, key=lambda step: int(step["id"][2:])):
                print(f"\n[{step['trajectory']} {step['type']}] {step['content'][:1500]}", end="")
        print(f"\nExpected: {answer}\nAnswered: {said.stdout}")
        assert sessions, "the Router did not dispatch"
        assert any(step["type"] == "result" and answer in step["content"] for step in steps), "no tool saw the answer"
        assert answer in said.stdout
