"""A real Synapse on loopback, which calls no other server, and accounts on it with which a test plays the people.

with Synapse() as synapse:
    agent, member = synapse.account("nightdesk"), synapse.account("member-1")
    room = member.make_room(agent, name="general")
    asked = member.say(room, "hello", to=agent)
    member.hears(agent, room, asked)
"""

import hmac
import json
import secrets
import shutil
import subprocess
import tempfile
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote

import httpx

from tests.support.paths import ROOT
from tests.support.programs import free_port, missing
from tests.support.service import client, eventually

SERVER, PASSWORD = "localhost", "password-for-tests"
_UNLIMITED = {"per_second": 10_000, "burst_count": 10_000}


def _settings(folder, port, secret):
    listener = {"port": port, "bind_addresses": ["127.0.0.1"], "type": "http", "resources": [{"names": ["client"]}]}
    return {
        "server_name": SERVER,
        "public_baseurl": f"http://127.0.0.1:{port}/",
        "listeners": [listener],
        "database": {"name": "sqlite3", "args": {"database": str(folder / "store.db")}},
        "media_store_path": str(folder / "media"),
        "signing_key": f"ed25519 a_test {secrets.token_hex(21)}A",
        "macaroon_secret_key": secrets.token_hex(),
        "registration_shared_secret": secret,
        "report_stats": False,
        "trusted_key_servers": [],
        "federation_domain_whitelist": [],
        "presence": {"enabled": False},
        "bcrypt_rounds": 4,
        "max_upload_size": "21M",
        **dict.fromkeys(("rc_message", "rc_joins_per_room", "rc_room_creation"), _UNLIMITED),
        "rc_joins": {"local": _UNLIMITED},
        "rc_login": dict.fromkeys(("address", "account"), _UNLIMITED),
        "rc_invites": dict.fromkeys(("per_room", "per_user", "per_issuer"), _UNLIMITED),
    }


class Synapse:
    def __init__(self):
        home = ROOT / "build" / "programs" / "synapse"
        if not (home / "installed").exists():
            missing("Synapse is not installed: run `make test-long`")
        port, self._secret = free_port(), secrets.token_hex()
        self.folder, self.url = Path(tempfile.mkdtemp(prefix="nightdesk-synapse-")), f"http://127.0.0.1:{port}"
        (self.folder / "settings.yaml").write_text(json.dumps(_settings(self.folder, port, self._secret)))
        command = [home / "bin" / "python", "-m", "synapse.app.homeserver", "-c", "settings.yaml"]
        with (self.folder / "log.txt").open("w") as log:
            self.process = subprocess.Popen(
                command, cwd=self.folder, env={}, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        self.http = client(self.url)
        try:
            eventually(self._answers, 240)
        except BaseException:
            self.__exit__()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.process.kill()
        self.process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _answers(self):
        assert self.process.poll() is None, (self.folder / "log.txt").read_text()
        with suppress(httpx.TransportError):
            return self.http.get("/_matrix/client/versions").is_success

    def account(self, name, shown=None, *, admin=False):
        nonce = self.http.get("/_synapse/admin/v1/register").json()["nonce"]
        signed = "\0".join([nonce, name, PASSWORD, "admin" if admin else "notadmin"])
        proof = hmac.new(self._secret.encode(), signed.encode(), "sha1")
        fields = {"nonce": nonce, "username": name, "password": PASSWORD, "displayname": shown or name.title()}
        made = self.http.post("/_synapse/admin/v1/register", json=fields | {"admin": admin, "mac": proof.hexdigest()})
        assert made.is_success, made.text
        return Account(self.http, made.json()["user_id"], made.json()["access_token"], fields["displayname"])

    def slow_down(self, account):
        """Allow the account one event a second."""
        headers = {"Authorization": f"Bearer {self.account(f'admin-{secrets.token_hex(3)}', admin=True).token}"}
        path, limit = f"/_synapse/admin/v1/users/{account.id}/override_ratelimit", {"messages_per_second": 1}
        self.http.post(path, headers=headers, json=limit | {"burst_count": 1}).raise_for_status()


class Account:
    """Sends events in the forms of the specification."""

    def __init__(self, http, account, token, name):
        self._http, self.id, self.token, self.name = http, account, token, name

    def request(self, method, path, **options):
        headers = {"Authorization": f"Bearer {self.token}"}
        response = self._http.request(method, f"/_matrix/{path}", headers=headers, **options)
        assert response.is_success, f"{method} {path}: {response.status_code} {response.text}"
        return response

    def api(self, method, *path, **data):
        given = {"params": data} if method == "GET" else {"json": data}
        return self.request(method, "client/v3/" + "/".join(quote(each, safe="") for each in path), **given).json()

    def sign_in(self):
        """Get a new token, and return it."""
        who = {"type": "m.login.password", "identifier": {"type": "m.id.user", "user": self.id}, "password": PASSWORD}
        self.token = self._http.post("/_matrix/client/v3/login", json=who).raise_for_status().json()["access_token"]
        return self.token

    def make_room(self, *others, state=None, **fields):
        """The others are invited, and not yet in it. `state` has the contents of state events, by their type."""
        first = [{"type": kind, "content": content} for kind, content in (state or {}).items()]
        invited = [each.id for each in others]
        return self.api("POST", "createRoom", invite=invited, initial_state=first, **fields)["room_id"]

    def join(self, room):
        self.api("POST", "rooms", room, "join")

    def leave(self, room):
        self.api("POST", "rooms", room, "leave")

    def invite(self, room, other):
        self.api("POST", "rooms", room, "invite", user_id=other.id)

    def set(self, room, kind, **content):
        self.api("PUT", "rooms", room, "state", kind, **content)

    def membership(self, room, other):
        return self.api("GET", "rooms", room, "state", "m.room.member", other.id)

    def sees(self, room, other, membership="join"):
        return eventually(lambda: (found := self.membership(room, other))["membership"] == membership and found)

    def send(self, room, content, kind="m.room.message"):
        return self.api("PUT", "rooms", room, "send", kind, secrets.token_hex(8), **content)["event_id"]

    def say(self, room, text, *, to=None, thread=None, reply=None, **more):
        content = _text(text, to) | more
        if thread:
            place = {"rel_type": "m.thread", "event_id": thread, "is_falling_back": not reply}
            content["m.relates_to"] = place | {"m.in_reply_to": {"event_id": reply or thread}}
        elif reply:
            content["m.relates_to"] = {"m.in_reply_to": {"event_id": reply}}
        return self.send(room, content)

    def edit(self, room, event, text, *, to=None):
        relation = {"rel_type": "m.replace", "event_id": event}
        return self.send(room, _text(f"* {text}", to) | {"m.new_content": _text(text, to), "m.relates_to": relation})

    def redact(self, room, event):
        return self.api("PUT", "rooms", room, "redact", event, secrets.token_hex(8))["event_id"]

    def react(self, room, event, key):
        return self.send(
            room, {"m.relates_to": {"rel_type": "m.annotation", "event_id": event, "key": key}}, "m.reaction"
        )

    def share(self, room, name, content, caption=None, **options):
        url = self.request("POST", "media/v3/upload", content=content).json()["content_uri"]
        return self.say(room, caption or name, msgtype="m.file", filename=name, url=url, **options)

    def download(self, url):
        return self.request("GET", f"client/v1/media/download/{url.removeprefix('mxc://')}").content

    def events(self, room, by=None, kind="m.room.message"):
        """Oldest first."""
        wanted = json.dumps({"types": [kind]} | ({"senders": [by.id]} if by else {}))
        return self.api("GET", "rooms", room, "messages", dir="b", limit=1000, filter=wanted)["chunk"][::-1]

    def posts(self, by, room, thread=None):
        """Someone's messages in a thread, or else outside all threads."""
        return [each for each in self.events(room, by) if thread_of(each) == thread]

    def hears(self, by, room, thread=None, count=1):
        found = eventually(lambda: len(posts := self.posts(by, room, thread)) >= count and posts)
        return [each["content"]["body"] for each in found]

    def reactions(self, by, room, event):
        found = [each["content"]["m.relates_to"] for each in self.events(room, by, "m.reaction")]
        return [each["key"] for each in found if each["event_id"] == event]

    def invitations(self):
        """A filter that is new each time keeps Synapse from repeating its last answer."""
        fresh = json.dumps({"room": {"timeline": {"types": [secrets.token_hex(4)]}}})
        return list(self.api("GET", "sync", filter=fresh).get("rooms", {}).get("invite", {}))


def thread_of(event):
    relation = event["content"].get("m.relates_to", {})
    return relation["event_id"] if relation.get("rel_type") == "m.thread" else None


def _text(text, to):
    body = f"{to.name}: {text}" if to else text
    return {"msgtype": "m.text", "body": body, "m.mentions": {"user_ids": [to.id] if to else []}}


class Gateway(ThreadingHTTPServer):
    """Stands before a Synapse, as a reverse proxy does, so that a test can spoil single requests.

    `before(method, path)` may return a status and headers to answer with. `after(method, path)` runs once Synapse has
    answered, and before the client hears of it.
    """

    daemon_threads = True

    def __init__(self, synapse):
        super().__init__(("127.0.0.1", 0), _Forward)
        self.url, self.onward = f"http://127.0.0.1:{self.server_port}", client(synapse.url)
        self.before = self.after = lambda method, path: None
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Forward(BaseHTTPRequestHandler):
    def forward(self):
        body, path = self.rfile.read(int(self.headers.get("Content-Length", 0))), unquote(self.path)
        with suppress(ConnectionError, httpx.TransportError):  # either side may have been killed
            if fault := self.server.before(self.command, path):
                return self.answer(*fault, b"")
            headers = {name: self.headers[name] for name in ("Authorization", "Content-Type") if name in self.headers}
            got = self.server.onward.request(self.command, self.path, content=body, headers=headers)
            self.server.after(self.command, path)
            return self.answer(got.status_code, {"Content-Type": got.headers["Content-Type"]}, got.content)

    do_GET = do_PUT = do_POST = forward  # noqa: N815

    def answer(self, status, headers, body):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
