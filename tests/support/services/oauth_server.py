"""The MCP SDK's own server and authorization server. Its refresh tokens work once, and a second use ends the login."""

import secrets
import threading
import time

import anyio
import uvicorn
from mcp.server.auth import provider as p
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions
from mcp.server.mcpserver import MCPServer
from mcp.shared.auth import OAuthClientInformationFull, OAuthToken
from starlette.responses import JSONResponse

from tests.support.programs import free_port
from tests.support.service import eventually


class OauthServer:
    def __init__(self, *, registers=True, email=None):
        port = free_port()
        self.url, self.life, self.denies, self.is_down = f"http://127.0.0.1:{port}", 3600, False, False
        self.clients, self.codes, self.access, self.refresh, self.issued = {}, {}, {}, {}, []
        self.refreshes, self.reuses, self.calls = 0, 0, 0
        self.refuses, self.answers = False, threading.Event()  # a refresh
        self.answers.set()
        registration = ClientRegistrationOptions(enabled=registers, default_scopes=["use"])
        own = {"resource_server_url": f"{self.url}/mcp", "validate_token_resource": True, "required_scopes": ["use"]}
        auth = AuthSettings(issuer_url=self.url, client_registration_options=registration, **own)
        server = MCPServer("notes", auth_server_provider=self, auth=auth, log_level=None)

        @server.tool()
        def whoami() -> str:
            self.calls += 1
            return f"You sent {get_access_token().token}"

        @server.custom_route("/tokeninfo", ["GET"])
        async def for_dovecot(request):
            token = await self.load_access_token(request.query_params["access_token"])
            is_good = token and token.expires_at > time.time()
            return JSONResponse({"active": "true", "email": email}) if is_good else JSONResponse({"active": "false"})

        app = server.streamable_http_app(stateless_http=True)

        async def unless_down(scope, receive, send):
            is_down = self.is_down and scope.get("path") == "/token"
            await (JSONResponse({}, 503) if is_down else app)(scope, receive, send)

        self._server = uvicorn.Server(uvicorn.Config(unless_down, port=port, log_level="critical", ws="none"))
        self._thread = threading.Thread(target=self._server.run, daemon=True)

    def __enter__(self):
        self._thread.start()
        eventually(lambda: self._server.started)
        return self

    def __exit__(self, *_):
        self.answers.set()
        self._server.should_exit = True
        self._thread.join(30)

    def register(self, name, secret, port):
        own = {"client_secret": secret, "token_endpoint_auth_method": "client_secret_post", "scope": "use"}
        redirects = [f"http://localhost:{port}/"]
        self.clients[name] = OAuthClientInformationFull(client_id=name, redirect_uris=redirects, **own)

    async def get_client(self, client_id):
        return self.clients.get(client_id)

    async def register_client(self, client_info):
        self.clients[client_info.client_id] = client_info

    async def authorize(self, client, params):
        back, code = str(params.redirect_uri), secrets.token_hex(16)
        if self.denies or (params.resource and client.client_id == "mail"):  # as Microsoft refuses `resource`
            return p.construct_redirect_uri(back, error="access_denied", error_description="No.", state=params.state)
        fields = params.model_dump(exclude={"state", "scopes"}) | {"scopes": params.scopes or ["use"]}
        self.codes[code] = p.AuthorizationCode(
            code=code, expires_at=time.time() + 300, client_id=client.client_id, **fields
        )
        return p.construct_redirect_uri(back, code=code, state=params.state, iss=self.url)

    async def load_authorization_code(self, client, authorization_code):
        return self.codes.get(authorization_code)

    async def exchange_authorization_code(self, client, authorization_code):
        return self._issue(self.codes.pop(authorization_code.code))

    async def load_refresh_token(self, client, refresh_token):
        if refresh_token in self.issued and refresh_token not in self.refresh:
            self.reuses += 1
            self.end_logins()
        return self.refresh.get(refresh_token)

    async def exchange_refresh_token(self, client, refresh_token, scopes):
        if self.refuses:
            raise p.TokenError("invalid_grant", f"Invalid refresh token: {refresh_token.token}")
        del self.refresh[refresh_token.token]
        self.refreshes += 1
        await anyio.sleep(0.5)  # time for another router to try the same
        await anyio.to_thread.run_sync(self.answers.wait)
        return self._issue(refresh_token)

    async def load_access_token(self, token):
        return self.access.get(token)

    def end_logins(self):
        self.access.clear()
        self.refresh.clear()

    def _issue(self, grant):
        access, refresh = tokens = secrets.token_hex(20), secrets.token_hex(20)
        same = {"client_id": grant.client_id, "scopes": grant.scopes, "resource": grant.resource}
        self.access[access] = p.AccessToken(token=access, expires_at=int(time.time() + self.life) + 60, **same)
        self.refresh[refresh] = p.RefreshToken(token=refresh, **same)
        self.issued += tokens
        return OAuthToken(access_token=access, refresh_token=refresh, expires_in=self.life)
