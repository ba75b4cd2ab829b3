"""`make test` installs servers with the real apt, and leaves no service running, or set to start.

All of it happens on throwaway layers over the machine's folders, with packages that the test builds.
"""

import os
import shutil
import subprocess

import pytest

from tests.support.paths import ROOT
from tests.support.programs import missing

SCRIPT = ROOT / "scripts" / "install-programs.sh"
INIT = """#!/bin/sh
### BEGIN INIT INFO
# Provides: NAME
# Required-Start:
# Required-Stop:
# Default-Start: 2 3 4 5
# Default-Stop: 0 1 6
### END INIT INFO
[ "$1" = status ] || echo "CALLED NAME $1"
"""
POSTINST = """#!/bin/sh
deb-systemd-helper enable NAME.service
update-rc.d NAME defaults
invoke-rc.d NAME start
[ NAME = theirs ] || invoke-rc.d theirs restart
[ NAME != broken ]
"""
SCENE = """
set -e
mount -t tmpfs layers layers
for top in etc usr var; do
    mkdir layers/$top layers/$top.work
    mount -t overlay layer -o lowerdir=/$top,upperdir=layers/$top,workdir=layers/$top.work /$top
done
mount -t tmpfs run /run
rm -rf /etc/apt/sources.list /etc/apt/sources.list.d /var/lib/apt/lists/*
rm -f /sbin/runlevel; printf '#!/bin/sh\\necho N 2\\n' > /sbin/runlevel
printf '#!/bin/sh\\n# theirs\\n' > /usr/sbin/policy-rc.d
chmod +x /sbin/runlevel /usr/sbin/policy-rc.d
dpkg -i theirs.deb
{ cat $1/DEBIAN/control; echo "Filename: ./$1.deb"
  echo "Size: $(wc -c < $1.deb)"; echo "SHA256: $(sha256sum < $1.deb | cut -c-64)"; } > Packages
echo "deb [trusted=yes] file:$PWD ./" > /etc/apt/sources.list
echo 'APT::Sandbox::User "root";' > /etc/apt/apt.conf.d/99test
CI= sh "$0" $1
ls /etc/init.d/$1 /etc/systemd/system/*.wants/* /etc/rc2.d/* /usr/sbin/policy-rc.d*
cat /usr/sbin/policy-rc.d
"""


def build(folder, name):
    files = {
        "DEBIAN/control": "Package: NAME\nVersion: 1\nArchitecture: all\nMaintainer: nobody\nDescription: a server\n",
        "DEBIAN/postinst": POSTINST,
        "etc/init.d/NAME": INIT,
        "usr/lib/systemd/system/NAME.service": "[Service]\nExecStart=true\n[Install]\nWantedBy=multi-user.target\n",
    }
    for path, text in files.items():
        (file := folder / name / path.replace("NAME", name)).parent.mkdir(0o755, parents=True, exist_ok=True)
        file.write_text(text.replace("NAME", name))
        file.chmod(0o755)
    subprocess.run(["dpkg-deb", "--build", name], cwd=folder, check=True, capture_output=True)


@pytest.mark.skipif(not shutil.which("apt-get"), reason="This machine has no apt")
@pytest.mark.parametrize("name", ["newcomer", "broken"])
def test_a_new_service_is_not_started_and_an_old_one_is_left_alone(tmp_path, name):
    if os.geteuid():
        missing("This needs root, for a mount namespace")
    (tmp_path / "layers").mkdir()
    for each in ("theirs", name):
        build(tmp_path, each)
    command = ["unshare", "--mount", "--net", "sh", "-c", SCENE, SCRIPT, name]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stdout + done.stderr
    lines = done.stdout.splitlines()
    assert [line for line in lines if line.startswith("CALLED")] == ["CALLED theirs start"]
    at_boot = [line for line in lines if line.startswith(("/etc/systemd/", "/etc/rc2.d/S"))]
    assert [sum(word in line for line in at_boot) for word in ("theirs", name)] == [2, 0]
    assert lines[-3:] == ["/usr/sbin/policy-rc.d", "#!/bin/sh", "# theirs"]
    assert ("Could not install" in done.stderr) == (name == "broken")
