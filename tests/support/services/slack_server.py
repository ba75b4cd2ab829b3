"""A stand-in for one Slack workspace, on loopback: the Web API, Socket Mode and signed requests, with Slack's limits.

with SlackServer() as slack, new_service(**slack.settings()) as service:
    ts = slack.say(f"{MENTION} hello")
    slack.hears(ts)  # the texts that were posted in that thread
"""

import asyncio
import hashlib
import hmac
import itertools
import json
import re
import threading
import time
from urllib.parse import urlencode

import httpx
import yaml
from aiohttp import WSMsgType, web

from tests.support.paths import ROOT
from tests.support.service import eventually

BOT_TOKEN, APP_TOKEN, SECRET = "xoxb-for-tests", "xapp-for-tests", "signing-secret-for-tests"
TEAM, BOT, BOT_ID, GENERAL = "T1", "UDESK", "BDESK", "CGENERAL"
MEMBER, OTHER_MEMBER, GUEST, STRANGER = "UMEMBER1", "UMEMBER2", "UGUEST", "USTRANGER"
MENTION = f"<@{BOT}>"
BURST = 8  # posts that a room takes at once. After that it takes one a second
SCOPES = yaml.safe_load((ROOT / "deploy/slack-manifest.yml").read_text())["oauth_config"]["scopes"]["bot"]
PAGE = 100  # Slack may give fewer items than were asked for


class RefusedError(Exception):
    pass


class SlackServer:
    def __init__(self):
        self.users, self.rooms, self.messages, self.files = {}, {}, {}, {}
        self.posts, self.uploads, self.reactions, self.calls = [], [], [], []
        self.crowds_pinged, self.limited = [], 0
        self.pinged = []  # each room and user that a post of ours mentioned
        self.scopes = set(SCOPES)
        self.faults = {}  # by method: an error code or HTTP status for every call, or a list with one for each
        self.token, self.expired = BOT_TOKEN, set()
        self.allowance = {}  # by method: the calls that it takes in a row, before a 429
        self.responses, self.tokens_seen = [], []  # to a response_url; and the header of each download
        self.acknowledged = {}  # by envelope
        self.connections, self.open_sockets, self.refuses_sockets = 0, 0, False
        self.hook = None  # the service's address. If set, events go there and not over the socket
        self._socket, self._stalled, self._credit = None, None, {}
        self._numbers, self._last_ts, self._lock = itertools.count(1), 0, threading.Lock()
        self._http = httpx.Client(trust_env=False, timeout=60)
        self.add_user(BOT, "nightdesk", is_bot=True)
        self.add_user(MEMBER, "member-1")
        self.add_user(OTHER_MEMBER, "member-2")
        self.add_user(GUEST, "guest", is_restricted=True)
        self.add_user(STRANGER, "stranger", team_id="T2")
        self.add_room(GENERAL)

    def __enter__(self):
        app = web.Application(client_max_size=2**26)
        app.router.add_route("*", "/api/{method}", self._call)
        app.router.add_get("/socket", self._connect)
        app.router.add_get("/files/{id}", self._download)
        app.router.add_get("/moved", self._redirect)
        app.router.add_get("/signed/{id}", self._signed)
        app.router.add_get("/signin", self._sign_in)
        app.router.add_post("/respond", self._respond)
        app.router.add_post("/files/{id}", self._upload)
        self._loop, self._runner = asyncio.new_event_loop(), web.AppRunner(app, shutdown_timeout=0.1)
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._run(self._runner.setup())
        self._run(web.TCPSite(self._runner, "127.0.0.1", 0).start())
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    def __exit__(self, *_):
        self._run(self._runner.cleanup())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._http.close()

    def settings(self):
        secrets = {"slack__bot_token": BOT_TOKEN, "slack__app_token": APP_TOKEN, "slack__signing_secret": SECRET}
        return secrets | {"slack__api_url": f"{self.url}/api/"}

    # The workspace

    def add_user(self, user, name, **fields):
        self.users[user] = {"id": user, "team_id": TEAM, "name": name, "profile": {"display_name": name}} | fields
        return user

    def add_room(self, room=None, members=(MEMBER, OTHER_MEMBER), **fields):
        room = room or f"C{next(self._numbers)}"
        usual = {"id": room, "name": room[1:].lower(), "is_private": False, "is_member": True}
        self.messages[room], self.rooms[room] = [], usual | {"members": [BOT, *members]} | fields
        return room

    def add_dm(self, user):
        return self.add_room(f"D{next(self._numbers)}", [user], is_im=True, is_private=True, user=user)

    def dm_of(self, user):
        return next((room["id"] for room in list(self.rooms.values()) if room.get("user") == user), None)

    def add_file(self, name, content, **fields):
        file = f"F{next(self._numbers)}"
        usual = {"id": file, "name": name, "size": len(content), "url_private_download": f"{self.url}/files/{file}"}
        self.files[file] = usual | fields, content
        return usual | fields

    # What people do

    def say(self, text, room=GENERAL, user=MEMBER, thread=None, *, heard=True, **fields):
        """Returns its ts, once the service has acknowledged it. If not `heard`, it is only in the history."""
        message = self._add(room, {"user": user, "text": text} | fields, thread)
        if heard:
            self.event(self.message_event(room, message))
        if heard and MENTION in text and not self.rooms[room].get("is_im"):
            self.event(message | {"type": "app_mention", "channel": room})
        return message["ts"]

    def edit(self, ts, text, room=GENERAL, *, heard=True):
        message = self.message(room, ts)
        before = dict(message)
        message |= {"text": text, "edited": {"user": message["user"], "ts": f"{int(time.time())}.000000"}}
        change = {"subtype": "message_changed", "hidden": True, "message": message, "previous_message": before}
        if heard:
            self.event(self.message_event(room, change | {"ts": self._ts()}))

    def delete(self, ts, room=GENERAL):
        """One that has replies leaves a tombstone."""
        before = dict(message := self.message(room, ts))
        change = {"subtype": "message_deleted", "deleted_ts": ts}
        if "latest_reply" in message:
            message |= {"subtype": "tombstone", "user": "USLACKBOT", "text": "This message was deleted.", "files": []}
            change = {"subtype": "message_changed", "message": message}
        else:
            self.messages[room].remove(message)
        self.event(self.message_event(room, change | {"hidden": True, "previous_message": before, "ts": self._ts()}))

    def press(self, post, label, user=MEMBER):
        (button,) = [each for each in post["blocks"][-1]["elements"] if each["text"]["text"] == label]
        payload = {"type": "block_actions", "user": {"id": user}, "channel": {"id": post["channel"]}}
        actions = [button | {"action_ts": self._ts()}]
        self.send("interactive", payload | {"message": self.message(post["channel"], post["ts"]), "actions": actions})

    def command(self, text, room=GENERAL, user=MEMBER):
        fields = {"command": "/nightdesk", "text": text, "channel_id": room, "user_id": user}
        return self.send("slash_commands", fields | {"trigger_id": self._ts(), "response_url": f"{self.url}/respond"})

    # What the service did

    def posted(self, thread=None, room=GENERAL):
        """The posts in a thread, or else those at the room's top level."""
        return [post for post in self.posts if (post["channel"], post.get("thread_ts")) == (room, thread)]

    def hears(self, thread=None, room=GENERAL, count=1):
        return eventually(lambda: len(posts := self.posted(thread, room)) >= count and [p["text"] for p in posts])

    # Sending

    def message(self, room, ts):
        return next(message for message in self.messages[room] if message["ts"] == ts)

    def message_event(self, room, message):
        info = self.rooms[room]
        kinds = {"is_im": "im", "is_mpim": "mpim", "is_private": "group"}
        kind = next((kind for flag, kind in kinds.items() if info.get(flag)), "channel")
        return message | {"type": "message", "channel": room, "channel_type": kind}

    def callback(self, event):
        return {"type": "event_callback", "team_id": TEAM, "event_id": f"Ev{next(self._numbers)}", "event": event}

    def event(self, event):
        self.send("events_api", self.callback(event))

    def send(self, kind, payload):
        """Returns what the service acknowledged it with."""
        if self.hook:
            forms = {"interactive": {"payload": json.dumps(payload)}, "slash_commands": payload}
            return (
                self.request(urlencode(forms[kind]) if kind in forms else json.dumps(payload)).raise_for_status().json()
            )
        eventually(lambda: self._socket is not None)
        socket, envelope = self._socket, self.offer(kind, payload)
        eventually(lambda: envelope in self.acknowledged or socket.closed)
        return self.acknowledged[envelope].get("payload") if envelope in self.acknowledged else self.send(kind, payload)

    def offer(self, kind, payload):
        """Sends it over the socket, and returns its envelope's id without waiting."""
        envelope = self._envelope(kind, payload)
        self._run(self._socket.send_json(envelope))
        return envelope["envelope_id"]

    def request(self, body, *, secret=SECRET, age=0):
        at = str(int(time.time()) - age)
        signature = hmac.new(secret.encode(), f"v0:{at}:{body}".encode(), hashlib.sha256).hexdigest()
        headers = {"X-Slack-Request-Timestamp": at, "X-Slack-Signature": f"v0={signature}"}
        return self._http.post(f"{self.hook}/hooks/slack", content=body, headers=headers)

    def stall(self):
        """The socket stays open, and nothing comes from it."""
        self._stalled, self._socket = eventually(lambda: self._socket is not None and [self._socket])[0], None

    def disconnect(self, reason):
        eventually(lambda: self._socket is not None)
        socket, self._socket = self._socket, None
        self._run(socket.send_json({"type": "disconnect", "reason": reason}))

    def _envelope(self, kind, payload):
        return {"envelope_id": f"e{next(self._numbers)}", "type": kind, "payload": payload}

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(30)

    def _ts(self):
        with self._lock:
            self._last_ts = max(self._last_ts + 1, time.time_ns() // 1000)
            return f"{self._last_ts // 10**6}.{self._last_ts % 10**6:06}"

    def _add(self, room, fields, thread):
        message = {"type": "message", "ts": self._ts()} | fields
        if thread:
            self.message(room, thread).update(thread_ts=thread, latest_reply=message["ts"])
            message["thread_ts"] = thread
        self.messages[room].append(message)
        return message

    # Serving

    async def _connect(self, request):
        if self.refuses_sockets:
            raise web.HTTPServiceUnavailable
        socket = web.WebSocketResponse(autoping=False)
        await socket.prepare(request)
        await socket.send_json({"type": "hello", "num_connections": 1})
        self.open_sockets += 1
        self._socket, self.connections = socket, self.connections + 1
        async for frame in socket:
            if frame.type == WSMsgType.PING and socket is not self._stalled:
                await socket.pong(frame.data)
            elif frame.type == WSMsgType.TEXT:
                self.acknowledged[frame.json()["envelope_id"]] = frame.json()
        self.open_sockets -= 1
        if self._socket is socket:
            self._socket = None
        return socket

    async def _redirect(self, request):
        """Slack's hosts want the token at each hop, and its content network has signed addresses:
        https://github.com/nextlevelbuilder/goclaw/pull/233"""
        self.tokens_seen.append(request.headers.get("Authorization"))
        raise web.HTTPFound(request.query.get("to", str(request.url)))

    async def _signed(self, request):
        self.tokens_seen.append(request.headers.get("Authorization"))
        return web.Response(body=self.files[request.match_info["id"]][1])

    async def _sign_in(self, request):
        """With status 200: https://github.com/slackapi/bolt-js/issues/2585"""
        return web.Response(text="<html>Sign in</html>", content_type="text/html")

    async def _respond(self, request):
        self.responses.append((await request.json())["text"])
        return web.Response(text="ok")

    async def _download(self, request):
        if request.headers.get("Authorization") != f"Bearer {BOT_TOKEN}" or request.match_info["id"] not in self.files:
            raise web.HTTPFound("/signin")
        self.calls.append("download")
        return web.Response(body=self.files[request.match_info["id"]][1])

    async def _upload(self, request):
        info, _ = self.files[request.match_info["id"]]
        self.files[info["id"]] = info, await request.read()
        return web.Response(text="OK")

    async def _call(self, request):
        method = request.match_info["method"]
        body = await request.json() if request.content_type == "application/json" else await request.post()
        self.calls.append(method)
        fault = self.faults.get(method)
        if isinstance(fault, list):
            fault = fault.pop(0) if fault else None
        # Each page counts against its method's limit: https://github.com/slackapi/python-slack-sdk/issues/1041
        if method in self.allowance and self.calls.count(method) % (self.allowance[method] + 1) == 0:
            fault = 429
        if request.headers.get("Authorization", "").removeprefix("Bearer ") in self.expired:
            fault = "token_expired"
        try:
            token = APP_TOKEN if method == "apps.connections.open" else self.token
            if fault or request.headers.get("Authorization") != f"Bearer {token}":
                raise RefusedError(fault or "invalid_auth")
            result = await getattr(self, "_" + method.replace(".", "_").lower())({**request.query, **body})
        except RefusedError as error:
            code, *needed = error.args
            if code == 429:
                return web.json_response(
                    {"ok": False, "error": "ratelimited"}, status=429, headers={"Retry-After": "1"}
                )
            if isinstance(code, int):
                return web.Response(status=code)
            return web.json_response({"ok": False, "error": code} | ({"needed": needed[0]} if needed else {}))
        return web.json_response({"ok": True} | result)

    def _room(self, room, *, joined=True):
        if room not in self.rooms:
            raise RefusedError("channel_not_found")
        if joined and not self.rooms[room]["is_member"]:
            raise RefusedError("not_in_channel")
        return self.rooms[room]

    def _page(self, field, items, given):
        start = int(given.get("cursor", 0))
        end = start + min(int(given.get("limit", PAGE)), PAGE)
        return {field: items[start:end], "response_metadata": {"next_cursor": str(end) if end < len(items) else ""}}

    async def _auth_test(self, given):
        us = {"user": "nightdesk", "user_id": BOT, "bot_id": BOT_ID}
        return {"url": "https://workspace.example/", "team": "Example", "team_id": TEAM} | us

    async def _apps_connections_open(self, given):
        return {"url": f"{self.url.replace('http', 'ws')}/socket?ticket=socket-ticket"}

    async def _users_info(self, given):
        if given["user"] not in self.users:
            raise RefusedError("user_not_found")
        return {"user": self.users[given["user"]]}

    async def _users_list(self, given):
        return self._page("members", [user for user in self.users.values() if user["team_id"] == TEAM], given)

    async def _users_conversations(self, given):
        joined = [room for room in list(self.rooms.values()) if room["is_member"]]
        hides_archived = given.get("exclude_archived") in ("1", "true")
        return self._page("channels", [r for r in joined if not (hides_archived and r.get("is_archived"))], given)

    async def _conversations_open(self, given):
        if "im:write" not in self.scopes:
            raise RefusedError("missing_scope", "im:write")
        user = (await self._users_info({"user": given["users"]}))["user"]
        if user.get("deleted") or user.get("is_bot"):
            raise RefusedError("user_disabled" if user.get("deleted") else "cannot_dm_bot")
        return {"channel": {"id": self.dm_of(user["id"]) or self.add_dm(user["id"])}}

    async def _conversations_info(self, given):
        return {"channel": {k: v for k, v in self._room(given["channel"], joined=False).items() if k != "members"}}

    async def _conversations_members(self, given):
        return self._page("members", self._room(given["channel"], joined=False)["members"], given)

    async def _conversations_history(self, given):
        messages = self.messages[self._room(given["channel"])["id"]]
        return self._page("messages", [m for m in messages[::-1] if m.get("thread_ts", m["ts"]) == m["ts"]], given)

    async def _conversations_replies(self, given):
        messages = self.messages[self._room(given["channel"])["id"]]
        thread = [m for m in messages if m.get("thread_ts", m["ts"]) == given["ts"]]
        return self._page("messages", [m for m in thread if m["ts"] < given.get("latest", "9")], given)

    async def _files_info(self, given):
        return {"file": self.files[given["file"]][0]}

    async def _reactions_add(self, given):
        reaction = (self._room(given["channel"])["id"], given["timestamp"], given["name"])
        if reaction in self.reactions:
            raise RefusedError("already_reacted")
        self.reactions.append(reaction)
        return {}

    async def _chat_postmessage(self, given):
        room, blocks = self._room(given["channel"])["id"], given.get("blocks", [])
        sections = [block["text"] for block in blocks if block["type"] == "section"]
        if self.rooms[room].get("is_archived"):
            raise RefusedError("is_archived")
        if not given.get("text"):
            raise RefusedError("no_text")
        if len(blocks) > 50 or any(len(section["text"]) > 3000 for section in sections):
            raise RefusedError("invalid_blocks")
        credit, at = self._credit.get(room, (BURST, time.monotonic()))
        if (credit := min(BURST, credit + time.monotonic() - at)) < 1:
            self.limited += 1
            raise RefusedError(429)
        self._credit[room] = credit - 1, time.monotonic()
        for each in [{"text": given["text"], "verbatim": not given.get("link_names")}, *sections]:
            plain = "" if each.get("verbatim") else "|@(?:here|channel|everyone)"
            self.crowds_pinged += re.findall(f"<!(?:here|channel|everyone|subteam){plain}", each["text"])
        self.pinged += [(room, user) for user in re.findall(r"<@(\w+)", given["text"])]
        fields = {"user": BOT, "bot_id": BOT_ID, "text": given["text"][:40_000], "blocks": blocks}
        message = self._add(room, fields, given.get("thread_ts"))
        self.posts.append(given | {"ts": message["ts"]})
        if self._socket is not None:  # our own post comes back, and may do so before this call's answer
            await self._socket.send_json(self._envelope("events_api", self.callback(self.message_event(room, message))))
        return {"channel": room, "ts": message["ts"]}

    async def _files_getuploadurlexternal(self, given):
        if not int(given["length"]):
            raise RefusedError("missing_argument")
        file = self.add_file(given["filename"], b"")
        return {"file_id": file["id"], "upload_url": file["url_private_download"]}

    async def _files_completeuploadexternal(self, given):
        room, files = self._room(given["channel_id"])["id"], json.loads(given["files"])
        for info, content in (self.files[file["id"]] for file in files):
            self.uploads.append(
                {"channel": room, "thread_ts": given.get("thread_ts"), "name": info["name"], "content": content}
            )
        return {"files": files}
