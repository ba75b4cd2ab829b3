"""A job can look at its own pages, in every kind of sandbox."""

import base64
import shutil
import struct
from pathlib import Path

import playwright
import pytest

from nightdesk.daemon.protocol.frames import Fetch, HostDecision, Write
from tests.daemon.machine import every_engine
from tests.support.programs import free_port, missing

PLAYWRIGHT = Path(playwright.__file__).parent / "driver" / "package"
PAGE = "<meta charset=utf-8><h1 id=a></h1><script>a.innerText = location.hash; console.log('drawn', 6 * 7)</script>"
DRIVE = """
require(".").chromium.launch({ executablePath: process.env.CHROME_BIN }).then(async (browser) => {
  const page = await browser.newPage();
  await page.goto(process.argv[2]);
  console.log(await page.innerText("h1"));
  await browser.close();
});
"""

pytestmark = pytest.mark.long


@every_engine
def test_a_page_is_pictured_and_driven_and_nobody_is_asked_about_a_host(idle):
    if not idle.engine and not all(shutil.which(name, path="/usr/local/bin:/usr/bin") for name in ("chromium", "node")):
        missing("This test needs Chromium and Node: apt install chromium nodejs")
    idle.rule = lambda asked: HostDecision(asked.session, asked.host, asked.ground, "refused", reason="no")
    idle.start("--workspace", PLAYWRIGHT)
    site = f"localhost:{(port := free_port())}"
    assert "ERR_CONNECTION_REFUSED" in idle.fails(f"screenshot {site}")
    idle.ok(Write("index.html", PAGE))
    idle.ok(f"python3 -m http.server -b 127.0.0.1 {port} 2>/dev/null & until curl -s {site}; do sleep 0.1; done")

    for word in ("ab", "ba"):  # with no font, these would look the same
        said = idle.ok(f"screenshot {site}/#{word} shots/{word}.png 640x480")
        assert "drawn 42" in said
        assert said.endswith(f"Saved shots/{word}.png.\n")
    one, other = map(base64.b64decode, idle.do(Fetch(["shots/ab.png", "shots/ba.png"])).files.values())
    assert struct.unpack("!II", one[16:24]) == (640, 480)
    assert one != other

    idle.ok(Write("drive.js", DRIVE))
    assert idle.ok(f"node drive.js http://{site}/#driven") == "#driven\n"
    assert not idle.host_questions
