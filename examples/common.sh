# What the demos share. `make` runs them in a network of their own, and ends all that they start.
export ASCEND_OVERLAY=1 HF_HUB_OFFLINE=1 VLLM_NO_USAGE_STATS=1
export VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo
logs=$(mktemp -d)
echo "Logs are in $logs."

# start PORT COMMAND...: runs it in the background, and waits until it is healthy.
start() {
    local port=$1
    shift
    echo "+ $*"
    "$@" >"$logs/$port.log" 2>&1 &
    until curl -fs -o /dev/null "http://127.0.0.1:$port/health"; do
        kill -0 $! 2>/dev/null || { tail -n 20 "$logs/$port.log"; exit 1; }
        sleep 1
    done
}

# serve PORT KV_TRANSFER_CONFIG
serve() {
    start "$1" vllm serve "$MODEL" --host 127.0.0.1 --port "$1" --max-model-len 2048 \
        --kv-cache-memory-bytes 512M --kv-transfer-config "$2"
}

# ask PORT TEXT
ask() {
    curl -sS --fail-with-body "http://127.0.0.1:$1/v1/chat/completions" \
        -H 'Content-Type: application/json' \
        -d '{"temperature": 0, "max_tokens": 24, "messages": [{"role": "user", "content": "'"$2"'"}]}' |
        python -c 'import json, sys; print("Answer:", json.load(sys.stdin)["choices"][0]["message"]["content"])'
}

# show_hits PORT: fails if it has loaded no tokens.
show_hits() {
    echo "Prompt tokens that port $1 loaded, and did not compute:"
    curl -s "http://127.0.0.1:$1/metrics" | grep '^vllm:external_prefix_cache_hits_total.* [1-9]'
}
