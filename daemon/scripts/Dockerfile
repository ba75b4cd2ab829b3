# The Docker sandbox's default image. The daemon builds it on first use, with no context.
ARG BASE=debian:trixie-slim
FROM ${BASE}

RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        build-essential ca-certificates curl git git-lfs jq nodejs npm openssh-client pkg-config procps \
        python-is-python3 python3-dev python3-pip python3-venv unzip \
        chromium-headless-shell fonts-dejavu-core fonts-liberation fonts-noto-color-emoji fonts-wqy-microhei \
    && apt-get clean && rm -rf /var/lib/apt/lists/*

# Jobs are not root, so `pip install` and `npm install -g` go to ~/.local, whose bin/ the daemon puts on PATH.
ENV PIP_BREAK_SYSTEM_PACKAGES=1 \
    PIP_DISABLE_PIP_VERSION_CHECK=1 \
    NPM_CONFIG_PREFIX=~/.local \
    NPM_CONFIG_UPDATE_NOTIFIER=false
