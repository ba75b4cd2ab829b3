"""A small company on loopback: a room on a Synapse, and a repository with two bugs on a Gitea."""

from nightdesk.bench.project import FILES
from tests.support.services.forge_server import toml

COMPLAINT = "Ugh, due dates crash for any invoice from December."
ROOM = "tally"


class Stack:
    """`member-1` is the same person on both servers. The room is the team's, and the agent may act there unasked."""

    def __init__(self, synapse, gitea):
        self.synapse, self.repository = synapse, gitea.repository(ROOM, files=FILES)
        self.agent, self.member = synapse.account("nightdesk"), synapse.account("member-1")
        self.room = self.member.make_room(self.agent, name=ROOM, room_alias_name=ROOM)

    def settings(self, matrix_url=None):
        tables = {
            "people": {"member-1": [f"matrix:{self.member.id}", "gitea:member-1"]},
            "matrix": {"url": matrix_url or self.synapse.url, "token": self.agent.token},
            f'matrix.rooms."{self.room}"': {"space": "team", "mode": "proactive"},
        }
        return f'home = "matrix:{self.room}"\n' + toml(tables) + self.repository.settings(poll_seconds=2)

    def connect(self, service):
        """Have Gitea tell a service that has just started of its events, and wait until that is in the room."""
        for hook in self.repository.api("GET", "/hooks"):
            self.repository.api("DELETE", f"/hooks/{hook['id']}")
        self.repository.send_hooks(f"{service.url}/hooks/gitea")
        self.member.sees(self.room, self.agent)
