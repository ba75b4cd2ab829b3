"""What a thinker's sandbox is sent: its files as an archive, and the shell scripts of its jobs."""

import codecs
import json
import shlex
from collections.abc import Mapping
from importlib import resources

from nightdesk.daemon.protocol.frames import REFUSED
from nightdesk.router.agent_files.thinkers.folder import Folder
from nightdesk.shared.base.text import clean
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import File
from nightdesk.shared.domain.history import stream
from nightdesk.shared.domain.work import files
from nightdesk.shared.settings import roles

COMMANDS = ("traj", "chat", "mem", "llm", "shellm")
ARCHIVE = "~/thinker.tar"
CONTEXT_TAIL = 30


def archive(tx: Tx, folder: Folder) -> bytes:
    own = resources.files(__package__)
    contents = {f"bin/{name}": (own.joinpath("client.sh").read_bytes(), True) for name in COMMANDS}
    contents["thinkers/_lib/common.sh"] = own.joinpath("common.sh").read_bytes(), False
    scripts = [f"thinkers/{folder.name}/{name}" for name in ("step", "start", "stop")]
    for file in folder.files:
        content = tx.get_one(File, file.file_id).content
        if file.path.endswith(".sh") or content.startswith((b"#!", codecs.BOM_UTF8 + b"#!")):
            content = content.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
        contents[file.path] = content, file.executable or file.path in scripts
    return files.archive(contents, tx.now)


def install(name: str) -> str:
    """Return the script that unpacks the thinker's files. What the thinker itself has written stays."""
    return f"""set -e
command -v bash >/dev/null || {{ echo "the sandbox has no bash"; exit 1; }}
mkdir -p ~/identity/trajectories ~/identity/memories
cd ~/identity
rm -rf skills thinkers/{name}/start thinkers/{name}/stop
mkdir skills
tar -xof {ARCHIVE}
rm {ARCHIVE}
"""


def run(name: str, script: str, step: Mapping[str, object] | None = None) -> str:
    """Return the script that runs `start`, `step` or `stop`. The job exits with REFUSED only if it never began."""
    given = f"printf '%s\\n' {shlex.quote(line(step))} | " if step else ""
    return f"""export IDENTITY_NAME={stream.AGENT} IDENTITY_DIR="$HOME/identity" THINKER_NAME={name}
export THINKERS_DIR="$IDENTITY_DIR/thinkers" SKILLS_DIR="$IDENTITY_DIR/skills" MEM_DIR="$IDENTITY_DIR/memories"
export TRAJ_ID={stream.ROOT} TRAJ_DIR="$IDENTITY_DIR/trajectories"
export THINK_MODEL={roles.LIGHT} THINK_CONTEXT_TAIL={CONTEXT_TAIL}
export NIGHTDESK_CONTROL="${{0%/*}}" PATH="$IDENTITY_DIR/bin:$PATH"
[ {script} = step ] || [ -e "$THINKERS_DIR/{name}/{script}" ] || exit 0
{given}"$THINKERS_DIR/{name}/{script}"
status=$?
exit $((status == {REFUSED} ? 127 : status))
"""


def line(step: object) -> str:
    """Return compact JSON, as `jq -c` would write it, since scripts also read steps with grep."""
    return clean(json.dumps(step, ensure_ascii=False, separators=(",", ":")))
