"""Makes the requests that both sides run. All their tokens are fixed, the decoded ones too."""

import random
from collections.abc import Sequence
from itertools import cycle, islice
from typing import NamedTuple

DEFAULT_CONTEXT = 260  # so that its decode steps cross into a new block, at any usual block size
MIN_CONTEXT, MAX_CONTEXT = 48, 32768
PHASES = PREFILL, CHUNKED_PREFILL, DECODE = "prefill", "chunked_prefill", "decode"
TEXT = (
    "The ferry leaves the harbour at seven, and reaches the island before noon if the wind is "
    "fair. Most of its passengers are farmers, who bring cheese to the market and take flour "
    "home. Last winter a storm kept it in port for nine days, so the school sent its lessons by "
    "radio. Question: a ticket costs 12 coins, and a child pays half. What do two adults and three "
    "children pay? Answer: 2 * 12 + 3 * 6 = 42 coins. The clerk works it out with a program:\n\n"
    "def fare(adults, children):\n    return 12 * adults + 6 * children\n\n"
    "渡船每天早上七点离开港口。天气好的时候中午以前就能到达小岛。\n\n"
    "Water boils at a lower temperature on a mountain than by the sea, because the air above it "
    "weighs less. Cooks there must therefore leave their beans on the fire for longer, or use a "
    "pot with a tight lid. The same rule explains why a weather glass falls as one climbs, and "
    "early travellers used it to measure the height of the passes that they crossed.\n\n"
)


class FixedRequest(NamedTuple):
    tokens: list[int]  # the last is only predicted
    prompt_len: int


def fixed_requests(text: Sequence[int], context: int) -> list[FixedRequest]:
    """Return three requests over the tokens of `text`. They end one by one, so batches shrink."""
    sizes = (5, 5), (min(37, context // 4), 7), (context - 8, 8)  # prompts, and decode steps
    return [
        FixedRequest(list(islice(cycle(text), prompt + decodes + 1)), prompt)
        for prompt, decodes in sizes
    ]


def random_text(vocab_size: int, length: int) -> list[int]:
    """Return tokens for a model with no tokenizer. Special ones usually lie at either end."""
    return random.Random(0).choices(range(vocab_size // 8, vocab_size // 2), k=length)
