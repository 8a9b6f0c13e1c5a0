#!/usr/bin/env bash
# usage: seed.sh FUZZER FOLDER. Fills the folder with well-formed inputs for the fuzzer to start from.
set -euo pipefail
repo=$(dirname "$0")/../..
case $1 in
  config_fuzzer)
    awk -v to="$2" '/^```/ { on = /toml/; n++; next } on { print >(to "/recipe" n) }' "$repo"/docs/*.md
    ;;
  events_fuzzer)
    protoc -I"$repo/proto" --encode=summaryd.tb.Event summaryd/tb/event.proto \
      <"$repo/tests/fuzz/events.txtpb" >"$2/event"
    cp --backup=numbered "$repo"/tests/fixtures/run-*/*/events.* "$2"
    ;;
  names_fuzzer)
    printf 'runs/é/../x' >"$2/run"
    printf '[::1]:7006' >"$2/address"
    printf 'data-0000000001-1' >"$2/segment"
    printf 'events.out.tfevents.1800000000.host.summaryd.000000' >"$2/file"
    ;;
  requests_fuzzer)
    protoc -I"$repo/proto" --encode=summaryd.v1.ShipRequest summaryd/v1/ingest.proto \
      <"$repo/tests/fuzz/requests.txtpb" >"$2/request"
    ;;
  spool_fuzzer) find "$repo"/tests/fixtures/spool-* -type f -exec cp --backup=numbered {} "$2" \; ;;
  storage_fuzzer) find "$repo"/tests/fixtures/run-* -type f -exec cp --backup=numbered {} "$2" \; ;;
esac
# libFuzzer passes over hidden files.
find "$2" -type f -name '.*' -exec bash -c 'mv "$1" "${1%/*}/x${1##*/}"' _ {} \;
