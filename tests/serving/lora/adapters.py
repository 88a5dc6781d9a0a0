"""Adapters made by the real peft. Each is judged by transformers, with the adapter merged."""

import itertools
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import offline, stepping
from tests.support.agreement import assert_agrees

RECIPES = {
    "all": {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"},
    "q-v": {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"], "use_rslora": True},
    "uneven": {
        "r": 16,
        "lora_alpha": 24,
        "target_modules": ["k_proj", "o_proj", "up_proj", "down_proj"],
        "rank_pattern": {"down_proj": 3},
        "alpha_pattern": {"down_proj": 5.0},
    },
    # Every linear layer but the routed experts, their gate, and what MLA folds into attention.
    "dense": {
        "r": 8,
        "lora_alpha": 8,
        "target_modules": r".*layers\.\d+\.(?!.*kv_b_proj)"
        r".*(_proj|_proj_(qkvz?|z|ba?|a|with_mqa)|shared_mlp\.\w+_linear)",
    },
}
_ids = itertools.count(1)


class Adapter(NamedTuple):
    lora: dict | None  # the fields of its LoRARequest
    merged: Path

    @property
    def folder(self):
        return Path(self.lora["lora_path"])


def named(folder, **fields):
    """The fields of a LoRARequest, with an id that no other has."""
    number = next(_ids)
    return {"lora_name": f"lora-{number}", "lora_int_id": number, "lora_path": str(folder)} | fields


def make_adapter(model, folder, auto=AutoModelForCausalLM, seed=0, merged=True, **settings):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    config = LoraConfig(init_lora_weights=False, **settings)  # which makes B random too
    base = auto.from_pretrained(model, dtype=torch.float32)
    # By a model's type, peft would take any `down_proj` to mean the routed experts' too.
    with mock.patch.object(base.config, "model_type", ""):
        tuned = get_peft_model(base, config)
    tuned.save_pretrained(folder / "adapter")
    if merged:
        tuned.merge_and_unload().save_pretrained(folder / "merged")
    return Adapter(named(folder / "adapter"), folder / "merged")


def assert_each_agrees(model, adapters, answers, exact):
    """Each answer is that of its own adapter, and so not the base model's."""
    for adapter, answer in zip(adapters, answers, strict=True):
        assert not isinstance(answer, str), answer
        assert_agrees(adapter.merged, [answer], exact)
        if adapter.lora:
            with pytest.raises(AssertionError):
                assert_agrees(model, [answer], exact)


def plan(adapters, prompts, max_tokens, **fields):
    options = {"max_tokens": max_tokens, "logprobs": 0}
    pairs = zip(prompts, adapters, strict=True)
    return [stepping.Planned(prompt, options, lora=x.lora, **fields) for prompt, x in pairs]


# Beside the engine.


def serve(planned, between_steps=lambda: None):
    """Each request's Answer, or the message with which it failed."""
    outputs = stepping.serve(planned, between_steps)
    return [x.error.message if hasattr(x, "error") else offline.answer(x) for x in outputs]


def add_lora(lora):
    return on_engine("add_lora", offline.lora_request(lora))


def on_engine(method, *args):
    return getattr(offline.newest().llm_engine, method)(*args)
