"""A real Glewlwyd, Debian's OpenID Connect provider, on loopback with its own login pages."""

import json
import shutil
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import httpx
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support.programs import free_port, missing
from tests.support.service import client, eventually

CLIENT, SECRET, PASSWORD = "nightdesk", "client-secret-for-tests", "made-up-password"
_SCHEMA = Path("/usr/share/dbconfig-common/data/glewlwyd/install/sqlite3")
_SETTINGS = """
port={port}
bind_address="127.0.0.1"
external_url="{url}"
login_url="login.html"
api_prefix="api"
static_files_path="{folder}/webapp/"
log_mode="console"
log_level="DEBUG"
cookie_secure=0
session_expiration=3600
session_key="glewlwyd"
admin_scope="g_admin"
profile_scope="g_profile"
user_module_path="/usr/lib/glewlwyd/user"
user_middleware_module_path="/usr/lib/glewlwyd/user_middleware"
client_module_path="/usr/lib/glewlwyd/client"
user_auth_scheme_module_path="/usr/lib/glewlwyd/scheme"
plugin_module_path="/usr/lib/glewlwyd/plugin"
hash_algorithm="SHA512"
database={{type="sqlite3"; path="{folder}/glewlwyd.db";}};
static_files_mime_types=(
  {{extension=".html"; mime_type="text/html";}},
  {{extension=".css"; mime_type="text/css";}},
  {{extension=".js"; mime_type="application/javascript";}},
  {{extension=".json"; mime_type="application/json";}}
)
"""


class Glewlwyd:
    """It is at `localhost`, so to a browser it is another site than a service at 127.0.0.1."""

    def __init__(self, folder):
        if not (shutil.which("glewlwyd") and _SCHEMA.exists()):
            missing("Glewlwyd is not installed: apt install glewlwyd")
        self.folder, port = folder, free_port()
        self.url = f"http://localhost:{port}"
        self.issuer, self._http = f"{self.url}/api/oidc", client(f"http://127.0.0.1:{port}/api")
        shutil.copytree("/usr/share/glewlwyd/webapp", folder / "webapp")
        if (config := folder / "webapp/config.json").is_dir():  # Debian 12 puts the file in a folder of its name
            config.rename(folder / "config").joinpath(config.name).rename(config)
        (folder / "glewlwyd.conf").write_text(_SETTINGS.format(port=port, url=self.url, folder=folder))
        with closing(sqlite3.connect(folder / "glewlwyd.db")) as database, database:
            database.executescript(_SCHEMA.read_text())
            formats = {"groups": {"multiple": True}, "verified": {"multiple": False}}
            formats = {name: each | {"read": True, "write": True} for name, each in formats.items()}
            parameters = json.dumps({"use-glewlwyd-connection": True, "data-format": formats})
            database.execute("UPDATE g_user_module_instance SET gumi_parameters = ?", [parameters])

    def __enter__(self):
        try:
            self.start()
            self._admin("POST", "/auth/", username="admin", password="password")  # as its schema ships
            self._admin("POST", "/mod/plugin/", module="oidc", name="oidc", parameters=self._plugin())
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        self._http.close()

    def start(self):
        with (self.folder / "log.txt").open("a") as log:
            command = ["glewlwyd", f"--config-file={self.folder}/glewlwyd.conf"]
            self.process = subprocess.Popen(command, stdout=log, stderr=log)
        eventually(self._answers)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def register(self, service_url):
        """Register a service as a client, and return its settings."""
        ways = {"authorization_type": ["code", "refresh_token"], "token_endpoint_auth_method": ["client_secret_basic"]}
        back = [f"{service_url}/signin/callback"]
        self._admin("POST", "/client/", client_id=CLIENT, confidential=True, password=SECRET, redirect_uri=back, **ways)
        own = {"sso__issuer": self.issuer, "sso__client_id": CLIENT, "sso__client_secret": SECRET}
        return own | {"public_url": service_url}

    def add(self, name, groups, verified=True):
        self._admin("POST", "/user/", username=name, password=PASSWORD, scope=["openid", "g_profile"])
        self.change(name, groups, verified)

    def change(self, name, groups, verified=True):
        fields = {"email": f"{name}@example.com", "groups": groups, "verified": "yes" if verified else "no"}
        self._admin("PUT", f"/user/{name}", scope=["openid", "g_profile"], **fields)

    def remove(self, name):
        self._admin("DELETE", f"/user/{name}")

    def _plugin(self):
        key, pem = rsa.generate_private_key(65537, 2048), serialization.Encoding.PEM
        private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        public = key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo)
        truth = {"type": "boolean", "boolean-value-true": "yes", "boolean-value-false": "no"}
        return {
            "iss": self.issuer,
            "jwt-type": "rsa",
            "jwt-key-size": "256",
            "key": private.decode(),
            "cert": public.decode(),
            "jwks-show": True,
            "access-token-duration": 3600,
            "refresh-token-duration": 3600,
            "code-duration": 600,
            "refresh-token-one-use": "always",
            "auth-type-code-enabled": True,
            "auth-type-refresh-enabled": True,
            "pkce-allowed": True,
            "pkce-required": True,
            "email-claim": "mandatory",
            "claims": [
                {"name": "groups", "user-property": "groups", "mandatory": True},
                {"name": "email_verified", "user-property": "verified", "mandatory": True, **truth},
            ],
        }

    def _admin(self, method, path, /, **body):
        response = self._http.request(method, path, json=body)
        assert response.is_success, f"{method} {path}: {response.status_code} {response.text}"

    def _answers(self):
        assert self.process.poll() is None, (self.folder / "log.txt").read_text()
        try:
            return self._http.get("/auth/scheme/").status_code
        except httpx.TransportError:
            return False
