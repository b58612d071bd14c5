#!/bin/sh
# The two one-off jobs of docker-compose.yml. Both are safe to repeat.
set -eu

migrate() {
    sql="temporal-sql-tool --plugin postgres12 --ep postgres -p 5432 -u temporal --db $1"
    $sql create
    $sql setup-schema -v 0.0
    $sql update-schema -d "/etc/temporal/schema/postgresql/v12/$2/versioned"
}

case "$1" in
schema)
    migrate temporal temporal
    migrate temporal_visibility visibility
    ;;
namespace)
    # The server's port opens before it takes requests, and a new namespace takes a moment to spread.
    for _ in $(seq 60); do
        temporal operator namespace describe --namespace default >/dev/null 2>&1 && exit 0
        temporal operator namespace create --namespace default --retention 2160h || true
        sleep 2
    done
    exit 1
    ;;
esac
