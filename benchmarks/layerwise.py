"""How much of a transfer the layerwise connector hides behind the prefill.

The whole of it is what the pull connector takes. What shows of it is how long the prefiller still
pushes after its prefill has ended. Both come from the servers' own metrics.
"""

import statistics

from benchmarks.serving import FLAGS, PROMPT_TOKENS, ROUNDS, deployed, first_token_seconds
from tests.support.deployment import PULL, PUSH, Forked
from tests.support.models import SMOLLM2, random_prompts


def _totals(prefiller: Forked, mover: Forked) -> tuple[float, float]:
    mover.settle()
    prefill = prefiller.metric("vllm:request_prefill_time_seconds_sum")
    return prefill, mover.metric("vllm:ascend_kv_transfer_seconds_total")


def main() -> None:
    rows: dict[str, list[tuple[float, float, float]]] = {PULL: [], PUSH: []}
    with deployed() as deployment:
        pairs = {name: deployment.pair(name, "cpu", SMOLLM2, base=FLAGS) for name in rows}
        for prompt in random_prompts([PROMPT_TOKENS] * (ROUNDS + 1), seed=0):
            for name, (prefiller, decoder, proxy) in pairs.items():
                mover = decoder if name == PULL else prefiller
                before = _totals(prefiller, mover)
                first_token = first_token_seconds(proxy, prompt)
                prefill, moving = (
                    b - a for a, b in zip(before, _totals(prefiller, mover), strict=True)
                )
                exposed = moving if name == PULL else max(moving - prefill, 0)
                rows[name].append((exposed, first_token - prefill, prefill))
    medians = {
        name: [statistics.median(x) for x in zip(*own[1:], strict=True)]
        for name, own in rows.items()
    }
    for name, (exposed, beyond, prefill) in medians.items():
        print(
            f"{name}: a prefill of {prefill:.2f} s. After it, the transfer takes "
            f"{exposed * 1000:.0f} ms, and the first token {beyond * 1000:.0f} ms."
        )
    print(f"Hidden: {1 - medians[PUSH][0] / medians[PULL][0]:.0%}")


if __name__ == "__main__":
    main()
