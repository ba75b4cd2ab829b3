"""docker-compose.yml and deploy/, judged by the programs that read them. Nothing here needs a Docker engine."""

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from nightdesk.daemon import options
from nightdesk.shared.settings import main as settings_file
from tests.cli.command import complaint, nightdesk
from tests.support.cluster import METRICS_TOKEN, POOL_TOKEN
from tests.support.paths import ROOT
from tests.support.programs import free_port, missing
from tests.support.service import NIGHTDESK, client, environment, eventually

pytestmark = pytest.mark.long

DEPLOY = ROOT / "deploy"
SECRETS = (
    *("NIGHTDESK_API_TOKEN", "NIGHTDESK_METRICS_TOKEN", "NIGHTDESK_SECRET_KEY", "NIGHTDESK_DAEMON__POOL_TOKEN"),
    *("POSTGRES_PASSWORD", "REDIS_PASSWORD", "GRAFANA_PASSWORD"),
)
TOKENS = "/run/nightdesk"
JOBS = ("router", "worker", "watchdog")


def read(name):
    return yaml.safe_load((DEPLOY / name).read_text())


def run(program, *arguments, cwd=ROOT):
    """With none of the caller's variables, which compose would prefer to those in .env."""
    if not shutil.which(program):
        missing(f"{program} is not installed: apt install {program.replace('promtool', 'prometheus')}")
    environment = {name: os.environ[name] for name in ("PATH", "HOME")}
    return subprocess.run([program, *arguments], cwd=cwd, env=environment, capture_output=True, text=True, timeout=120)


def succeeds(*command, **more):
    done = run(*command, **more)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


RULES = [rule for group in read("prometheus/alerts.yml")["groups"] for rule in group["rules"]]
PANELS = json.loads((DEPLOY / "grafana/dashboards/nightdesk.json").read_text())["panels"]


# Monitoring


def selectors(expression):
    """Each metric name, with its matchers."""
    bare = re.sub(r"\bby \(.*?\)|\[.*?\]", " ", expression)
    found = re.findall(r"\b[A-Za-z_]\w*+(?:\{.*?\}|(?!\s*\())", bare)
    return [selector for selector in found if selector not in ("and", "or", "unless")]


@pytest.fixture
def query(desk, tmp_path, services):
    """Asks a Prometheus that has the shipped settings, but for its pace, its folders and how it finds the processes."""
    succeeds("prometheus", "--version")
    config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text().replace(TOKENS, str(tmp_path)))
    config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    for job in config["scrape_configs"]:
        (name,) = job.pop("dns_sd_configs")[0]["names"]
        job["static_configs"] = [{"targets": [f"127.0.0.1:{part.port}" for part in desk.parts[name]]}]
    shutil.copytree(DEPLOY / "prometheus", tmp_path, dirs_exist_ok=True)
    config["rule_files"].append("always.yml")  # ALERTS exists only while there is an alert
    always = {"groups": [{"name": "test", "rules": [{"alert": "Always", "expr": "vector(1)"}]}]}
    (tmp_path / "always.yml").write_text(json.dumps(always))
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"

    def ask(expression):
        expression = re.sub(r"\$__(rate_interval|range)\b", "5m", expression)  # as Grafana would
        answer = http.get("/api/v1/query", params={"query": expression})
        assert answer.is_success, f"{expression}: {answer.text}"
        return answer.json()["data"]["result"]

    def ready():
        assert process.poll() is None, (tmp_path / "log").read_text()
        try:
            return http.get("/-/ready").is_success
        except httpx.TransportError:
            return False

    with (tmp_path / "log").open("w") as log, httpx.Client(base_url=f"http://{address}", trust_env=False) as http:
        start = [
            word.replace("$$", "$").replace(TOKENS, str(tmp_path)) for word in services["prometheus"]["entrypoint"]
        ]
        flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=series", f"--web.listen-address={address}"]
        variables = dict.fromkeys(services["prometheus"]["environment"], METRICS_TOKEN)
        process = subprocess.Popen([*start, *flags], cwd=tmp_path, stderr=log, env=os.environ | variables)
        try:
            eventually(ready)
            yield ask
        finally:
            process.kill()
            process.wait()


@pytest.mark.xdist_group("cluster")
@pytest.mark.parametrize("way", ["distributed"])
def test_every_panel_and_alert_reads_series_that_a_real_prometheus_scraped(desk, query):
    def value(expression):
        return next((float(series["value"][1]) for series in query(expression)), 0)

    eventually(lambda: value("count(max_over_time(up[5m]) == 1)") == sum(len(desk.parts[job]) for job in JOBS))
    desk.say("echo measured")
    desk.hears()
    desk.quiet()
    for counter in (
        'nightdesk_task_seconds_count{outcome="done"}',
        'nightdesk_tokens_total{role="worker", kind="input"}',
        'nightdesk_entered_state_total{kind="trigger", state="dispatched"}',
        'nightdesk_entered_state_total{kind="message", state="sent"}',
    ):
        eventually(lambda counter=counter: value(f"sum(increase({counter}[5m]))") > 0)
    assert any(line["message"].endswith(" is sent") for line in desk.log_lines())
    eventually(lambda: query("ALERTS") and value("min(up)"))

    targets = [target for panel in PANELS for target in panel["targets"]]
    for expression in (item["expr"] for item in (*targets, *RULES)):
        assert selectors(expression), expression
        labels = set()
        for selector in selectors(expression):
            found = query(selector)
            assert found, f"no such series: {selector}"
            labels.update(*(series["metric"] for series in found))
        assert set(re.findall(r"\w+", " ".join(re.findall(r"\bby \((.*?)\)", expression)))) <= labels, expression
    for target in targets:
        drawn = query(target["expr"])
        assert any(series["value"][1] != "NaN" for series in drawn), f"nothing to draw: {target['expr']}"
        assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= drawn[0]["metric"].keys(), target
    eventually(lambda: not [rule["alert"] for rule in RULES if query(rule["expr"])])


@pytest.mark.xdist_group("cluster")
@pytest.mark.parametrize("way", ["distributed"])
def test_every_process_gives_its_metrics_only_to_the_operators_token_and_the_metrics_token(desk, people):
    def status(url, token):
        with client(token=token) as http:
            return http.get(url).status_code

    tokens = {desk.token: 200, METRICS_TOKEN: 200, None: 401, "wrong": 401, people[0].token: 401, POOL_TOKEN: 401}
    for job in JOBS:
        assert {token: status(f"{desk.parts[job][0].url}/metrics", token) for token in tokens} == tokens
    assert status(f"{desk.url}/v1/status", METRICS_TOKEN) == 401


WELL = {
    **{f'up{{job="{job}"}}': "1+0x20" for job in JOBS},
    "nightdesk_watchdog_last_run_timestamp_seconds": "0+60x20",
    'nightdesk_model_calls_total{role="worker", result="ok"}': "0+10x20",
}
FAULTS = {
    "NoRouter": {'up{job="router"}': "1 stale"},
    "NoWorker": {'up{job="worker"}': "1 0+0x20"},
    "WatchdogSilent": {"nightdesk_watchdog_last_run_timestamp_seconds": "60+0x20"},
    "NoPoolMachine": {'nightdesk_machines_online{kind="pool"}': "0+0x20"},
    "DatabaseUnreachable": {"nightdesk_store_up": "0+0x20"},
    "RedisUnreachable": {"nightdesk_broker_up": "0+0x20"},
    "TurnsKeepDying": {'nightdesk_recoveries_total{queue="worker"}': "0+1x20"},
    "TriggersWaiting": {"nightdesk_trigger_oldest_seconds": "0+60x20"},
    "QueueBehind": {'nightdesk_queue_oldest_seconds{queue="worker"}': "0+60x20"},
    "ChannelFailing": {"nightdesk_channels_failing": "1+0x20"},
    "OutboxBehind": {"nightdesk_outbox_oldest_seconds": "0+60x20"},
    "RequestsFailed": {'nightdesk_entered_state_total{kind="message", state="failed"}': "0+0x10 1+0x10"},
    "ModelRefused": {'nightdesk_paused{role="worker"}': "1+0x20"},
    "ModelCallsFailing": {'nightdesk_model_calls_total{role="worker", result="unavailable"}': "0+10x20"},
}


def test_each_fault_fires_its_alert_and_no_other(tmp_path):
    """promtool plays 20 minutes of each, with one value a minute."""

    def case(alert):
        series = [{"series": name, "values": values} for name, values in (WELL | FAULTS[alert]).items()]
        firing = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "20m"}
        expected = {"exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}]}
        return {"interval": "1m", "input_series": series, "promql_expr_test": [firing | expected]}

    succeeds("promtool", "check", "config", "--syntax-only", DEPLOY / "prometheus/prometheus.yml")
    cases = {"rule_files": [str(DEPLOY / "prometheus/alerts.yml")], "tests": [case(rule["alert"]) for rule in RULES]}
    (tmp_path / "cases.yml").write_text(json.dumps(cases))
    succeeds("promtool", "test", "rules", tmp_path / "cases.yml")


# Compose


def checkout(folder):
    shutil.copy(ROOT / "docker-compose.yml", folder)
    shutil.copytree(DEPLOY, folder / "deploy")
    return folder


def make_env(folder):
    succeeds("sh", folder / "deploy/make-env.sh")
    return dict(line.split("=", 1) for line in (folder / ".env").read_text().splitlines())


def mounts(service):
    """Source by target. Compose 1 prints some mounts as text, and later versions print all as tables."""
    pairs = (
        mount.split(":")[:2] if isinstance(mount, str) else (mount["source"], mount["target"])
        for mount in service.get("volumes", [])
    )
    return {target: source for source, target in pairs}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = checkout(tmp_path_factory.mktemp("compose"))
    own = "OPENAI_API_KEY=model-key\nMACHINE_DATA=/srv/a machine\nDAEMON_OPTIONS=--allow-host example.com --cpus 1"
    (folder / ".env").write_text(own)
    return folder


@pytest.fixture(scope="module")
def env(folder):
    return make_env(folder)


@pytest.fixture(scope="module")
def compose(folder, env):
    return yaml.safe_load(succeeds("docker-compose", "config", cwd=folder).stdout)


@pytest.fixture
def services(compose):
    return compose["services"]


def holders(services, text):
    return {name for name, service in services.items() if text in json.dumps(service)}


def test_secrets_are_random_private_and_kept(folder, env, tmp_path):
    other = make_env(checkout(tmp_path))
    assert len({found[name] for found in (env, other) for name in SECRETS}) == 2 * len(SECRETS)
    assert all(re.fullmatch("[0-9a-f]{64}", env[name]) for name in SECRETS)
    assert (folder / ".env").stat().st_mode & 0o777 == 0o600
    assert make_env(folder) == env
    assert env["DAEMON_OPTIONS"].endswith("--cpus 1")


@pytest.mark.parametrize("secret", SECRETS)
def test_no_secret_has_a_default(env, tmp_path, secret):
    (checkout(tmp_path) / ".env").write_text("".join(f"{name}={env[name]}\n" for name in SECRETS if name != secret))
    done = run("docker-compose", "config", cwd=tmp_path)
    assert done.returncode
    assert "run sh deploy/make-env.sh" in done.stderr


def test_each_secret_reaches_only_its_users(services, env):
    assert {name: holders(services, env[name]) for name in (*SECRETS, "OPENAI_API_KEY")} == {
        "NIGHTDESK_API_TOKEN": {*JOBS},
        "NIGHTDESK_METRICS_TOKEN": {*JOBS, "prometheus"},
        "NIGHTDESK_SECRET_KEY": {*JOBS},
        "OPENAI_API_KEY": {*JOBS},
        "NIGHTDESK_DAEMON__POOL_TOKEN": {*JOBS, "daemon"},
        "POSTGRES_PASSWORD": {*JOBS, "postgres"},
        "REDIS_PASSWORD": {*JOBS, "redis"},
        "GRAFANA_PASSWORD": {"grafana"},
    }


def test_only_the_router_and_grafana_are_published_and_on_loopback(services):
    published = {name: service["ports"] for name, service in services.items() if "ports" in service}
    assert published.keys() == {"router", "grafana"}
    assert all("127.0.0.1" in str(port) for ports in published.values() for port in ports)
    assert not holders(services, "network_mode") | holders(services, '"privileged"')


def test_every_service_has_a_health_check_and_is_restarted(services):
    assert services.keys() == {*JOBS, "daemon", "postgres", "redis", "prometheus", "grafana"}
    for name, service in services.items():
        assert service["healthcheck"]["test"][0] in ("CMD", "CMD-SHELL"), name
        assert service["restart"] == "unless-stopped", name


def test_only_the_daemon_has_the_engine_and_it_shares_no_network_with_the_stores(compose, services):
    """Sandboxes have no network of their own, so what they could reach is what the daemon's proxy could."""

    def neighbours(name):
        networks = set(services[name]["networks"])
        return {other for other, service in services.items() if networks & set(service["networks"])} - {name}

    assert holders(services, "docker.sock") == {"daemon"}
    assert neighbours("daemon") == {"router"}
    for store, other in (("postgres", "redis"), ("redis", "postgres")):
        assert neighbours(store) == {*JOBS, other}
        assert all(compose["networks"][network]["internal"] for network in services[store]["networks"])


def words(service):
    return shlex.split(command) if isinstance(command := service["command"], str) else command


def test_the_daemon_accepts_its_command_and_sees_its_data_where_the_engine_does(services, monkeypatch):
    monkeypatch.setenv(options.URL_VARIABLE, services["daemon"]["environment"][options.URL_VARIABLE])
    given = options.parse(words(services["daemon"])[1:])
    assert options.addresses(given) == ["http://router:7420"]
    assert (given.name, given.sandbox, given.allow_host, given.cpus) == ("compose", "docker", ["example.com"], 1)
    assert mounts(services["daemon"])[str(given.data)] == "/srv/a machine"
    assert str(given.workspace) in mounts(services["daemon"])


def test_the_daemon_gets_the_sandbox_settings_and_no_key(services, env, new_service, tmp_path):
    """It is given compose's variables. Its flags are read from the process that it becomes."""
    service = new_service(daemon__pool_token=env["NIGHTDESK_DAEMON__POOL_TOKEN"])
    (service.data / "nightdesk.toml").write_text(
        '[sandbox]\nallow_hosts = ["*.example.com"]\nallow_private = ["10.1.0.0/16"]\nmemory_mb = 777\n'
        f'network = "internet"\nmounts = ["{tmp_path}/absent"]\nvariables = {{STAGE = "for-jobs"}}\n'
    )
    given = {name: value for name, value in services["daemon"]["environment"].items() if name.startswith("NIGHTDESK")}
    (tmp_path / "absent").mkdir()
    with service:
        (tmp_path / "absent").rmdir()
        command = [NIGHTDESK, "daemon", f"--url={service.url}", f"--data={tmp_path}/pool", "--name=compose"]
        refused = nightdesk(*command[1:], env=given | {"NIGHTDESK_DAEMON__POOL_TOKEN": "wrong"})
        assert "refused this machine's token" in complaint(refused)
        daemon = psutil.Popen(command, env=environment() | given, stderr=subprocess.PIPE, text=True)
        try:
            eventually(lambda: len(service.items("/v1/machines")) == 2)
            flags, variables = options.parse(daemon.cmdline()[4:]), daemon.environ()
        finally:
            daemon.terminate()
        assert "absent, which is no folder here" in daemon.communicate()[1]
        assert service.http.get(settings_file.SANDBOX_PATH).status_code == 401
    assert (flags.allow_host, flags.allow_private) == (["*.example.com"], ["10.1.0.0/16"])
    assert (flags.memory_mb, flags.network, flags.mount) == (777, "internet", [])
    assert service.settings["models__api_key"] not in str([flags, variables])


def test_a_companys_proxy_and_authority_reach_the_service_and_the_daemon(env, tmp_path):
    own = {"HTTPS_PROXY": "http://proxy.corp.test:3128", "NO_PROXY": ".corp.test", "CA_FILE": "/srv/ca.pem"}
    (checkout(tmp_path) / ".env").write_text("".join(f"{name}={value}\n" for name, value in (env | own).items()))
    services = yaml.safe_load(succeeds("docker-compose", "config", cwd=tmp_path).stdout)["services"]
    for name in (*JOBS, "daemon"):
        given = services[name]["environment"]
        assert (given["HTTPS_PROXY"], given.get("https_proxy")) == (own["HTTPS_PROXY"], None)
        assert {"router", ".corp.test"} <= set(given["no_proxy"].split(","))
        assert mounts(services[name])[given["SSL_CERT_FILE"]] == own["CA_FILE"]


def test_the_service_accepts_its_settings_and_has_time_to_drain(services, monkeypatch, tmp_path):
    for name, value in services["worker"]["environment"].items():
        monkeypatch.setenv(name, value or "")
    loaded = settings_file.load(tmp_path, Path(mounts(services["worker"])["/etc/nightdesk.toml"]), warn=pytest.fail)
    for job in JOBS:
        assert int(services[job]["stop_grace_period"].removesuffix("s")) > loaded.worker.drain_seconds


def test_prometheus_and_grafana_are_pointed_at_services_that_they_can_reach(services):
    def reaches(one, other):
        return set(services[one]["networks"]) & set(services[other]["networks"])

    scraped = [job["dns_sd_configs"][0] for job in read("prometheus/prometheus.yml")["scrape_configs"]]
    assert [target["names"] for target in scraped] == [[job] for job in JOBS]
    for job, target in zip(JOBS, scraped, strict=True):
        assert words(services[job])[-4:] == ["--host", "0.0.0.0", "--port", str(target["port"])]
        assert reaches("prometheus", job)
    (source,) = read("grafana/datasources/prometheus.yml")["datasources"]
    assert reaches("grafana", httpx.URL(source["url"]).host)
    assert {panel["datasource"]["uid"] for panel in PANELS} == {source["uid"]}
    (provider,) = read("grafana/dashboards/provider.yml")["providers"]
    assert Path(mounts(services["grafana"])[provider["options"]["path"]], "nightdesk.json").is_file()


# systemd


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="This machine has no systemd")
def test_systemd_accepts_the_units(tmp_path):
    """It checks that the program exists, so the units are given this one. A misspelt key is only a warning."""
    for unit in (DEPLOY / "systemd").iterdir():
        (tmp_path / unit.name).write_text(unit.read_text().replace("/opt/nightdesk/bin/nightdesk", NIGHTDESK))
    done = succeeds("systemd-analyze", "verify", *tmp_path.iterdir())
    said = [line for line in (done.stdout + done.stderr).splitlines() if "DelegateSubgroup" not in line]  # new in 254
    assert "nightdesk-" not in "".join(said)
