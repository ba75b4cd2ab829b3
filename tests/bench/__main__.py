"""`make bench`: overhead and scaling, on a PostgreSQL, a Redis and a Docker engine of its own."""

import os
import subprocess
import sys
from contextlib import ExitStack

from tests.support.engine import engine
from tests.support.programs import Postgres, Redis
from tests.support.service import NIGHTDESK

with ExitStack() as servers:
    servers.callback((postgres := Postgres()).remove)
    servers.callback((redis := Redis()).stop)
    docker = {"DOCKER_HOST": servers.enter_context(engine()).host}
    arms = "--sandbox=bubblewrap", "--sandbox=docker", "--distributed", postgres.new_database(), redis.url
    parts = ["overhead", "sessions", *arms], ["workers", "--distributed", postgres.new_database(), redis.url]
    for part in parts:
        if status := subprocess.run([NIGHTDESK, "bench", *part, *sys.argv[1:]], env=os.environ | docker).returncode:
            sys.exit(status)
        redis.client.flushall()
