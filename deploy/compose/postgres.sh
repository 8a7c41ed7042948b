#!/bin/sh
# Runs PostgreSQL with one database, named $1, which an ordinary role of the same name owns.
set -eu
name=$1
volume=/var/lib/postgresql/data

if [ ! -d "$PGDATA" ]; then
  # Made aside and renamed, so that an interrupted first start leaves no half-made cluster.
  draft=$volume/draft
  rm -rf "$draft"
  initdb --pgdata "$draft" --encoding UTF8 --no-locale --auth-local peer --auth-host scram-sha-256 >/dev/null
  echo "host $name $name samenet scram-sha-256" >>"$draft/pg_hba.conf"
  # A failed statement would otherwise be logged, password and all.
  postgres --single -D "$draft" -c exit_on_error=on -c log_min_error_statement=panic postgres >/dev/null <<SQL
CREATE ROLE $name LOGIN PASSWORD '$(cat $volume/password)'
CREATE DATABASE $name OWNER $name
SQL
  mv "$draft" "$PGDATA"
fi
exec postgres -c listen_addresses='*'
