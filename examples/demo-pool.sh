#!/usr/bin/env bash
# A master and two servers on one host. The second loads a prefix that the first computed.
set -euo pipefail
. "$(dirname "$0")/common.sh"

start 9003 mooncake_master --rpc_address 127.0.0.1 --metrics_host 127.0.0.1
export MOONCAKE_MASTER=127.0.0.1:50051 MOONCAKE_GLOBAL_SEGMENT_SIZE=512MB
for port in 8100 8200; do
    serve $port '{"kv_connector": "AscendStoreConnector", "kv_role": "kv_both", "kv_connector_extra_config": {"use_layerwise": true}}'
done

notes="The ferry leaves at nine. $(printf 'The sea is calm today. %.0s' $(seq 40))"
ask 8100 "$notes When does the ferry leave?"
ask 8200 "$notes How is the sea today?"
show_hits 8200
