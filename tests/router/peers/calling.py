"""The SDK's own client, for tests that are not asynchronous, and a Router that hands requests on."""

import asyncio
import uuid
from types import SimpleNamespace

import httpx
from a2a import helpers, types
from a2a.client import A2ACardResolver, ClientConfig, ClientFactory

from nightdesk.bench.model import call
from tests.support.scripts import route
from tests.support.service import eventually


def state(task):
    return types.TaskState.Name(task.status.state).removeprefix("TASK_STATE_").lower()


def answer(task):
    return [helpers.get_artifact_text(each) for each in task.artifacts if each.name == "answer"]


def status_text(task):
    return helpers.get_message_text(task.status.message)


class Peer:
    def __init__(self, service, *options, name=None, version="1.0"):
        self.name, self.url, self.version = name or f"peer-{uuid.uuid4().hex[:6]}", service.url, version
        added = service.run("peer", "add", self.name, *options)
        assert added.returncode == 0, added.stderr
        self.token, self.space = added.stdout.strip(), f"public:a2a/{self.name}"

    def use(self, work, **config):
        async def run():
            headers = {"Authorization": f"Bearer {self.token}"}
            async with httpx.AsyncClient(headers=headers, timeout=120, trust_env=False, verify=False) as http:
                card = await A2ACardResolver(http, self.url).get_agent_card()
                (chosen,) = [each for each in card.supported_interfaces if each.protocol_version == self.version]
                card = types.AgentCard(capabilities=card.capabilities, supported_interfaces=[chosen])
                return await work(ClientFactory(ClientConfig(httpx_client=http, **config)).create(card))

        return asyncio.run(run())

    def stream(self, text, *parts, streaming=True, polling=False, **fields):
        fields.setdefault("message_id", str(uuid.uuid4()))
        message = types.Message(role=types.Role.ROLE_USER, parts=[types.Part(text=text), *parts], **fields)

        async def send(client):
            return [event async for event in client.send_message(types.SendMessageRequest(message=message))]

        return self.use(send, streaming=streaming, polling=polling)

    def send(self, *arguments, **fields):
        """Returns the task once it has ended or asks something."""
        return self.stream(*arguments, streaming=False, **fields)[0].task

    def start(self, *arguments, **fields):
        return self.send(*arguments, polling=True, **fields)

    def get(self, name):
        return self.use(lambda client: client.get_task(types.GetTaskRequest(id=name)))

    def cancel(self, name):
        return self.use(lambda client: client.cancel_task(types.CancelTaskRequest(id=name)))

    def list(self, **fields):
        return self.use(lambda client: client.list_tasks(types.ListTasksRequest(**fields)))

    def reaches(self, name, wanted):
        return eventually(lambda: state(task := self.get(name)) == wanted and task)


def hand_on(request):
    """A request like `AGENT: TEXT` is delegated, and one like `s3: TEXT` steers. The rest is routed as usual."""
    calls = []
    for trigger in request.triggers:
        name, colon, text = trigger["text"].partition(": ")
        if trigger["kind"] == "report" or not colon:
            calls += route(SimpleNamespace(triggers=[trigger])) if trigger.get("addressed", True) else []
        elif name[1:].isdigit():
            calls.append(call("steer", session=name, text=text, triggers=[trigger["trigger"]]))
        else:
            calls.append(call("delegate", agent=name, text=text, triggers=[trigger["trigger"]]))
    return calls or "Nothing to do."
