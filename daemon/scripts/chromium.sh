#!/bin/sh
# Runs the Chromium that the supervisor found, so that it works in a session. Later flags override these.

# Chromium's own sandbox refuses root, and can't be made inside a container. A session's sandbox stands in for it.
if [ "$(id -u)" = 0 ] || [ "$(uname -n)" = sandbox ]; then set -- --no-sandbox "$@"; fi
# It calls its makers whatever the flags say. Sent past the proxy, those calls fail, and nobody is asked to allow them.
makers=update.googleapis.com,content-autofill.googleapis.com,safebrowsing.googleapis.com
makers=$makers,optimizationguide-pa.googleapis.com,accounts.google.com,clients2.google.com,clients.google.com,mtalk.google.com,gvt1.com
[ -z "$no_proxy" ] || export no_proxy="$no_proxy,$makers"
exec "$NIGHTDESK_BROWSER" --headless --disable-dev-shm-usage --no-first-run --use-mock-keychain --log-level=3 \
    --disable-background-networking --disable-component-update --disable-sync "$@"
