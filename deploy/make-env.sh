#!/bin/sh
# Adds the secrets that docker-compose.yml needs to the .env beside it. One that is already there is never changed.
set -eu
cd "$(dirname "$0")/.."

umask 077
touch .env
chmod 600 .env
[ -z "$(tail -c 1 .env)" ] || echo >>.env # An editor may have left the last line open.

for name in NIGHTDESK_API_TOKEN NIGHTDESK_METRICS_TOKEN NIGHTDESK_SECRET_KEY NIGHTDESK_DAEMON__POOL_TOKEN \
    POSTGRES_PASSWORD REDIS_PASSWORD GRAFANA_PASSWORD; do
    grep -Eq "^[^#=A-Z_]*$name *= *[\"']?[^\"'[:space:]]" .env && continue
    secret=$(od -An -v -N32 -tx1 /dev/urandom)
    echo "$name=$(echo "$secret" | tr -d ' \n')" >>.env
    echo "Added $name."
done
echo "The secrets are in $PWD/.env. Put your model's key there too, and keep a copy."
