"""Payloads for the tests of alerts, the generic hook and calendars, and a real Alertmanager."""

import json
import shutil
import subprocess

import httpx

from tests.support.programs import free_port, missing
from tests.support.service import eventually


def alert(host, status="firing", since="2030-01-01T00:00:00Z", **annotations):
    labels = {"alertname": "DiskFull", "host": host}
    return {"status": status, "labels": labels, "annotations": annotations, "startsAt": since}


def group(*alerts, name="DiskFull", **more):
    status = "firing" if any(each["status"] == "firing" for each in alerts) else "resolved"
    body = {"status": status, "alerts": alerts, "groupKey": f"{{}}:{name}", "groupLabels": {"alertname": name}}
    return json.dumps(body | more).encode()


def event(title, *lines, uid=None):
    return "\r\n".join(["BEGIN:VEVENT", f"UID:{uid or title}", f"SUMMARY:{title}", *lines, "END:VEVENT"])


def feed(*entries):
    return "\r\n".join(["BEGIN:VCALENDAR", "VERSION:2.0", *entries, "END:VCALENDAR", ""]).encode()


class Alertmanager:
    """Notifies at once, and repeats a firing group several times a second, unless `route` says otherwise."""

    def __init__(self, folder, url, token, **route):
        program = shutil.which("prometheus-alertmanager") or shutil.which("alertmanager")
        if not program:
            missing("Alertmanager is not installed: apt install prometheus-alertmanager")
        timing = {"group_wait": "0s", "group_interval": "200ms", "repeat_interval": "200ms"}
        hook = {"url": url, "http_config": {"authorization": {"credentials": token}}}
        config = {
            "route": {"receiver": "nightdesk", "group_by": ["alertname"], **timing, **route},
            "receivers": [{"name": "nightdesk", "webhook_configs": [hook]}],
        }
        (folder / "alertmanager.yml").write_text(json.dumps(config))
        address = f"127.0.0.1:{free_port()}"
        options = [f"--web.listen-address={address}", "--cluster.listen-address=", f"--storage.path={folder}"]
        command = [program, f"--config.file={folder}/alertmanager.yml", "--log.level=warn", *options]
        self._process = subprocess.Popen(command)
        self._http = httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=30)

    def __enter__(self):
        try:
            eventually(self._answers)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._http.close()
        self._process.kill()
        self._process.wait()

    def send(self, labels, **more):
        self.send_all([labels], **more)

    def send_all(self, many, **more):
        self._http.post("/api/v2/alerts", json=[{"labels": labels, **more} for labels in many]).raise_for_status()

    def count(self, metric):
        """Of webhook notifications."""
        lines = self._http.get("/metrics").text.splitlines()
        own = [line for line in lines if line.startswith(f'alertmanager_{metric}{{integration="webhook"')]
        assert own, metric
        return sum(float(line.split()[-1]) for line in own)

    def _answers(self):
        try:
            return self._http.get("/-/ready").is_success
        except httpx.TransportError:
            return False
