"""A router dies twice on the way to a pull request. Real processes, PostgreSQL, Redis and git; GitHub is a stand-in."""

import threading

from tests.support.scripts import team
from tests.support.service import START_SECONDS, eventually
from tests.support.services import forge_desk
from tests.support.services.github_server import GitHubServer


class Fatal(GitHubServer):
    """Carries out the first push and the first opening, and kills the router before it hears of either."""

    def __init__(self, folder):
        self.router, self.fatal, self.killed = None, {"git-receive-pack", "pulls"}, threading.Semaphore(0)
        super().__init__(folder)

    def answer(self, request):
        answer = super().answer(request)
        if request.method == "POST" and (action := request.path.rpartition("/")[2]) in self.fatal:
            self.fatal.remove(action)
            self.router.kill()
            self.killed.release()
        return answer


def test_a_router_killed_after_the_push_and_after_the_opening_makes_one_pull_request(new_cluster, own_model, tmp_path):
    own_model.script = team(forge_desk.worker, forge_desk.router)
    with Fatal(tmp_path / "github") as github:
        desk = new_cluster(watchdog__lease_seconds=6)
        (desk.data / "nightdesk.toml").write_text(github.settings(poll_seconds=1))
        with desk:
            (github.router,) = desk.parts["router"]
            desk.say(f"work: {github.repository}")
            for opened in (0, 1):
                assert github.killed.acquire(timeout=START_SECONDS)
                assert (len(github.branches()), len(github.pulls())) == (2, opened)
                github.router.start()
            eventually(github.router.ready, START_SECONDS)
            desk.hears(seconds=120)
            eventually(lambda: desk.get("/v1/sessions/s1")["waiting_for"] == "review")
            (pull,) = github.pulls()
            github.merge(pull["number"], hook=False)
            assert "was merged" in desk.reaches("s1", "done")["result"]
            desk.quiet()
            assert desk.texts() == [f"Opened {pull['html_url']}"]
            assert len(github.asked("POST", "/pulls$")) == len(github.asked("POST", "/git-receive-pack$")) == 1
