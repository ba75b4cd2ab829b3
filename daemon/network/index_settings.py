"""Points a session's package tools at this machine's indexes.

It is done by files in the home folder, since variables would override a project's own settings. The defaults of
pip and npm are not written, since those files do override an image's.
"""

from pathlib import Path

from nightdesk.daemon.isolation import PROXY_PORT
from nightdesk.daemon.network.index_tools import Answers
from nightdesk.daemon.network.indexes import target

_LOOPBACK = {"localhost", "127.0.0.1", "::1"}  # in a sandbox these are its own, and tools skip the proxy for them


def make_home(home: Path, found: Answers) -> None:
    """Create a home folder with settings for each package tool. The folder appears whole or not at all."""
    (draft := home.with_suffix(".draft")).mkdir(exist_ok=True)
    yarn = found.get("yarn", found.get("npm", []))[:1]
    mirror = '[source.crates-io]\nreplace-with = "machine"\n[source.machine]\nregistry = "{}"'
    files = {
        ".config/pip/pip.conf": _pip(found),
        ".config/uv/uv.toml": _uv(found),
        ".npmrc": _npm(found),
        ".yarnrc": [f'registry "{url}"' for url in yarn],
        ".yarnrc.yml": [f'npmRegistryServer: "{url}"' for url in yarn],
        ".cargo/config.toml": [mirror.format(url) for url in found.get("cargo", [])],
        ".config/go/env": [f"GOPROXY={','.join(found['go'])},direct"] if "go" in found else [],
        ".gemrc": [":sources:", *(f"- {url}" for url in found["gem"])] if "gem" in found else [],
    }
    for name, lines in files.items():
        if lines:
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_text("\n".join(lines) + "\n")
    draft.rename(home)


def _pip(found: Answers) -> list[str]:
    settings = {
        "index-url": found.get("pip", [] if "pip default" in found else found.get("uv", []))[:1],
        "extra-index-url": found.get("pip extra", []),
        "find-links": found.get("pip links", []),
    }
    urls = [url for each in settings.values() for url in each]
    # pip passes over a plain HTTP index unless it is named here. For HTTPS this would turn off verification.
    settings["trusted-host"] = [url.split("/")[2] for url in urls if url.startswith("http:")]
    settings["proxy"] = [f"http://127.0.0.1:{PROXY_PORT}"] if _on_loopback(urls) else []
    return ["[global]", *(f"{name} = {' '.join(each)}" for name, each in settings.items() if each)] if urls else []


def _uv(found: Answers) -> list[str]:
    """Return uv's settings. It does not read pip's, so on a machine without uv they name pip's indexes."""
    tool = "uv" if "uv" in found else "pip"
    extras = [f'[[index]]\nurl = "{url}"' for url in found.get(f"{tool} extra", [])]
    return extras + [f'[[index]]\nurl = "{url}"\ndefault = true' for url in found.get(tool, [])[:1]]


def _npm(found: Answers) -> list[str]:
    scopes = {key[4:]: urls[0] for key, urls in found.items() if key == "npm" or key.startswith("npm @")}
    lines = [f"{scope}:registry={url}".removeprefix(":") for scope, url in scopes.items()]
    return lines + (["noproxy=sandbox"] if _on_loopback([*scopes.values()]) else [])


def _on_loopback(urls: list[str]) -> bool:
    return any(target(url).host in _LOOPBACK for url in urls)
