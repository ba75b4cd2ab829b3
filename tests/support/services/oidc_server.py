"""A stand-in for a hosted OpenID Connect provider, for the answers that a real one can't be made to give."""

import base64
import hashlib
import json
import secrets
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

import jwt
from cryptography.hazmat.primitives.asymmetric import ec

CLIENT, SECRET = "nightdesk", "client-secret-for-tests-of-32-bytes"


def new_key():
    return ec.generate_private_key(ec.SECP256R1())


class OidcServer:
    """It signs in the subject that `present` names, unasked. Each refresh token works once."""

    def __init__(self):
        self.key, self.users, self._codes, self._access, self.refresh_tokens = new_key(), {}, {}, {}, {}
        self.present = None
        self.reset()
        owner = self

        class Handler(BaseHTTPRequestHandler):
            def answer(self):
                address, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
                name, fields = address.path.rpartition("/")[2], dict(parse_qsl(address.query or body.decode()))
                route = getattr(owner, f"_{name.replace('-', '_')}")
                status, content = owner.broken.get(name) or route(fields, self.headers.get("Authorization", ""))
                self.send_response(status)
                if status == 302:
                    self.send_header("Location", content)
                self.end_headers()
                self.wfile.write((content if isinstance(content, str) else json.dumps(content)).encode())

            do_GET = do_POST = answer  # noqa: N815

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def reset(self):
        self.broken = {}  # a status and a body, by the last part of a route
        self.metadata, self.in_id_token, self.in_userinfo = {}, {}, {}  # each overrides what is sent
        self.signer, self.gives_refresh_tokens = None, True

    def settings(self):
        return {"sso__issuer": self.url, "sso__client_id": CLIENT, "sso__client_secret": SECRET}

    def _openid_configuration(self, *_):
        routes = {f"{name}_endpoint": f"{self.url}/{name}" for name in ("authorization", "token", "userinfo")}
        return 200, {"issuer": self.url, "jwks_uri": f"{self.url}/keys", **routes} | self.metadata

    def _keys(self, *_):
        return 200, {"keys": [jwt.algorithms.ECAlgorithm.to_jwk(self.key.public_key(), as_dict=True) | {"kid": "1"}]}

    def _authorization(self, asked, _):
        self._codes[code := secrets.token_hex()] = asked | {"sub": self.present}
        return 302, f"{asked['redirect_uri']}?{urlencode({'code': code, 'state': asked['state']})}"

    def _token(self, fields, authorization):
        if authorization != "Basic " + base64.b64encode(f"{CLIENT}:{SECRET}".encode()).decode():
            return 401, {"error": "invalid_client"}
        if fields["grant_type"] == "refresh_token":
            subject, more = self.refresh_tokens.pop(fields["refresh_token"], None), {}
        else:
            asked = self._codes.pop(fields["code"], {})
            proof = base64.urlsafe_b64encode(hashlib.sha256(fields["code_verifier"].encode()).digest()).decode()
            subject = asked["sub"] if proof.rstrip("=") == asked.get("code_challenge") else None
            more = {"nonce": asked.get("nonce")}
        if subject not in self.users:
            return 400, {"error": "invalid_grant"}
        now, access, refresh = int(time.time()), secrets.token_hex(), secrets.token_hex()
        claims = {"iss": self.url, "aud": CLIENT, "sub": subject, "iat": now, "exp": now + 300, **more}
        key, algorithm = self.signer or (self.key, "ES256")
        id_token = jwt.encode(claims | self.users[subject] | self.in_id_token, key, algorithm, {"kid": "1"})
        self._access[access], self.refresh_tokens[refresh] = subject, subject
        tokens = {"token_type": "Bearer", "access_token": access, "id_token": id_token}
        return 200, tokens | ({"refresh_token": refresh} if self.gives_refresh_tokens else {})

    def _userinfo(self, _, authorization):
        return 200, {"sub": self._access[authorization.removeprefix("Bearer ")]} | self.in_userinfo
