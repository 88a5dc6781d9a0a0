"""Prompts of embeddings for the tiny models, and what transformers makes of them."""

import torch

from tests.support.agreement import assert_matches
from tests.support.models import _reference, random_prompts


def random_embeds(length, seed, tokens=0, width=128):
    """With `tokens`, every so many positions hold a token instead."""
    embeds = 0.15 * torch.randn(length, width, generator=torch.Generator().manual_seed(seed))
    prompt = {"prompt_embeds": embeds.bfloat16().float()}
    if tokens:
        prompt["prompt_token_ids"] = random_prompts([length], seed)[0]
        prompt["prompt_is_token_ids"] = [position % tokens == 0 for position in range(length)]
    return prompt


@torch.inference_mode()
def assert_embeds_agree(model, prompt, answer, exact):
    reference, embeds = _reference(str(model)), prompt["prompt_embeds"].float()
    embed = reference.get_input_embeddings()
    if is_token := prompt.get("prompt_is_token_ids"):
        own = embed(torch.tensor(prompt["prompt_token_ids"]))
        embeds = torch.where(torch.tensor(is_token)[:, None], own, embeds)
    whole = torch.cat((embeds, embed(torch.tensor(answer.tokens[:-1]))))
    logits = reference(inputs_embeds=whole[None]).logits[0, -len(answer.tokens) :]
    assert_matches(answer, logits.log_softmax(-1), exact)
