#!/bin/sh
# As root: installs Debian packages whose servers the tests start for themselves. Left alone, apt would start each as a
# service, now and at every boot. Services that were here before are neither stopped, restarted nor disabled.
set -eu
PATH=$PATH:/usr/sbin:/sbin

POLICY=/usr/sbin/policy-rc.d
EARLIER=$POLICY.before-nightdesk
NOTE="# Only while Nightdesk's tests install their programs."

at_boot() {
    ls -d /etc/systemd/system/*.wants/* /etc/systemd/system/*.requires/* /etc/rc[2-5].d/S* \
        /etc/postgresql/*/*/start.conf 2>/dev/null || true
}

restore_policy() {
    if grep -qsF "$NOTE" $POLICY; then rm $POLICY; fi
    if [ -e $EARLIER ] || [ -L $EARLIER ]; then mv $EARLIER $POLICY; fi
}

finish() {
    for entry in $(at_boot | grep -vxF "$before"); do
        case $entry in
        /etc/systemd/*) rm -f "$entry" ;;
        # A PostgreSQL service that was here before would start the new cluster too.
        /etc/postgresql/*) echo manual >"$entry" ;;
        *) [ ! -L "$entry" ] || update-rc.d "${entry##*/S??}" disable || true ;;
        esac
    done
    restore_policy
}

restore_policy # after a run that was killed
before=$(at_boot)
trap finish EXIT
trap 'exit 1' HUP INT TERM

# Packages ask this program before they start or stop a service. Should it be left behind, it refuses nobody else.
if [ -e $POLICY ] || [ -L $POLICY ]; then mv $POLICY $EARLIER; fi
cat >$POLICY <<END
#!/bin/sh
$NOTE
[ -z "\${NIGHTDESK_INSTALLS:-}" ] || exit 101
[ ! -x $EARLIER ] || exec $EARLIER "\$@"
END
chmod 755 $POLICY

# One unreachable source fails the update, though the others may hold all that is needed.
apt-get update -qq || true
NIGHTDESK_INSTALLS=1 NEEDRESTART_SUSPEND=1 DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq -y --no-install-recommends --no-upgrade --no-remove "$@"
