"""Provides what the connectors' registrations share."""

from collections.abc import Callable
from typing import Any

from ascend_overlay.patches.vllm_classes import (
    BLOCK_POOL,
    COORDINATOR,
    KV_CACHE_MANAGER,
    REQUEST,
    SINGLE_TYPE_MANAGER,
    STATIC_FORWARD_CONTEXT,
    members,
)
from ascend_overlay.patching.record import Evidence

_HOOK = "vllm.distributed.kv_transfer.kv_connector.factory:KVConnectorFactory.register_connector"

CONNECTOR_RELIES_ON = (
    STATIC_FORWARD_CONTEXT,
    "vllm.distributed.kv_transfer.kv_connector.v1.multi_connector:MultiConnector.sub_connectors",
    *members(KV_CACHE_MANAGER, "block_pool", "coordinator", "get_block_ids"),
    f"{COORDINATOR}.single_type_managers",
    *members(SINGLE_TYPE_MANAGER, "block_size", "get_num_skipped_tokens"),
    *members(BLOCK_POOL, "blocks", "free_blocks", "num_hash_lookahead_tokens", "touch"),
    "vllm.model_executor.layers.attention_layer_base:AttentionLayerBase.is_draft_layer",
    *members(
        REQUEST,
        "all_token_ids",
        "cache_salt",
        "lora_request",
        "mm_features",
        "num_computed_tokens",
        "num_prompt_tokens",
        "prompt_embeds",
        "resumable",
        "status",
    ),
)
DISAGG_CHANGES = (
    "On a prefiller this connector also changes vLLM's Request: it removes the prompt's last "
    "token, which the decoder computes, from the token lists, the count and the block hashes. With "
    "a draft model, it sets a logit bias for that token in a copy of the sampling parameters. It "
    "finds the client's request id by cutting off vLLM's sample prefix and 9-character suffix."
)
DISAGG_RELIES_ON = (
    *CONNECTOR_RELIES_ON,
    *members(
        REQUEST,
        "_all_token_ids",
        "block_hashes",
        "kv_transfer_params",
        "max_tokens",
        "prompt_token_ids",
        "sampling_params",
    ),
    f"{BLOCK_POOL}.hash_block_size",
    "vllm.v1.engine.input_processor:InputProcessor.assign_request_id",
    "vllm.v1.engine.parallel_sampling:ParentRequest.get_child_info",
)


def connector_targets(module: str, name: str, *aliases: str) -> dict[str, Callable[[Any], None]]:
    def under(alias: str) -> Callable[[Any], None]:
        return lambda register: register(alias, f"ascend_overlay.connectors.{module}", name)

    return {f"{_HOOK}[{alias}]": under(alias) for alias in (name, *aliases)}


def has_connector(name: str) -> Evidence:
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    known = sorted(KVConnectorFactory._registry)
    return Evidence(name not in known, f"connectors: {known}")
