"""Generation at batch 1 with `ngram` drafts and without, on two engines that take turns.

The prompts are cached after the warm-up, so the time is that of decoding.
"""

import statistics
import time

from benchmarks.engines import device_parser, driver
from benchmarks.targets import ratios, report
from tests.support import offline, speculation
from tests.support.models import SMOLLM2

NEW_TOKENS = 96
NGRAM = {"method": "ngram", "num_speculative_tokens": 5}  # with vLLM's n-grams of 5
OPTIONS = {"max_model_len": 512, "kv_cache_memory_bytes": 2**28, "skip_tokenizer_init": False}
PASSAGE = (
    "The harbour office opens at seven, when the first boats come back with the night's catch. "
    "A clerk weighs each crate, writes the figure in a ledger, and hands the skipper a receipt. "
    "Buyers from the inland towns arrive an hour later and bid in the long shed by the quay. "
    "Whatever is unsold by noon goes to the cannery, which pays a fixed price. In winter the "
    "channel has to be cleared of ice, and the office charges every boat a small fee for that."
)
# Each with the least that its ratio should be.
TASKS = {
    "quoting the prompt": (f"Repeat this text word for word.\n\n{PASSAGE}", 1.5),
    "writing freely": ("Explain how a bicycle's gears make it easier to climb a hill.", 0.9),
}


def timed_answer(question: str) -> tuple[float, list[int], list[int]]:
    """The seconds that it took, its tokens, and the tokens drafted and accepted."""
    from vllm import SamplingParams

    llm, params = offline.newest(), SamplingParams(temperature=0, max_tokens=NEW_TOKENS)
    is_drafting = llm.llm_engine.vllm_config.speculative_config is not None
    before = speculation.acceptance() if is_drafting else []
    start = time.perf_counter()
    (output,) = llm.chat([{"role": "user", "content": question}], params, use_tqdm=False)
    seconds = time.perf_counter() - start
    after = speculation.acceptance() if is_drafting else []
    counts = [now - then for now, then in zip(after, before, strict=True)]
    return seconds, list(output.outputs[0].token_ids), counts


def main() -> None:
    parser = device_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    with (
        driver(arguments.device) as plain,
        driver(arguments.device) as drafting,
        offline.engine(plain, SMOLLM2, **OPTIONS),
        offline.engine(drafting, SMOLLM2, **OPTIONS, speculative_config=NGRAM),
    ):
        print(f"{SMOLLM2}, greedy, up to {NEW_TOKENS} tokens, {NGRAM}")
        for task, (question, wanted) in TASKS.items():
            _, expected, _ = plain(timed_answer, question)
            _, tokens, (drafted, accepted) = drafting(timed_answer, question)
            rounds = [
                [engine(timed_answer, question)[0] for engine in (plain, drafting)]
                for _ in range(arguments.rounds)
            ]
            sides = zip((expected, tokens), zip(*rounds, strict=True), strict=True)
            theirs, ours = ([len(text) / x for x in seconds] for text, seconds in sides)
            print(
                f"{task}: {len(tokens)} tokens, {'the same' if tokens == expected else 'OTHERS'} "
                f"with drafts; {accepted} of {drafted} accepted; {statistics.median(ours):.1f} "
                f"tokens a second beside {statistics.median(theirs):.1f}"
            )
            ratio, text = ratios(ours, theirs)
            report("  to no drafts", text, f"at least {wanted}", ratio >= wanted)


if __name__ == "__main__":
    main()
