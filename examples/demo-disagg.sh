#!/usr/bin/env bash
# A prefiller, a decoder and the proxy on one host. With --layerwise, the prefiller pushes.
set -euo pipefail
. "$(dirname "$0")/common.sh"

connector=MooncakeConnectorV1
[ "${1:-}" != --layerwise ] || connector=MooncakeLayerwiseConnector

serve 8100 '{"kv_connector": "'$connector'", "kv_role": "kv_producer", "kv_port": 30000}'
serve 8200 '{"kv_connector": "'$connector'", "kv_role": "kv_consumer", "kv_port": 30100}'
start 8000 ascend-overlay proxy --prefill http://127.0.0.1:8100 --decode http://127.0.0.1:8200 "$@"

ask 8000 "What is the capital of France?"
show_hits 8200
