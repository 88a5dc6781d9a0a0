"""What a decode step of a dense Qwen3 asks of the card. These are the simulator's counts."""

from typing import Any

from benchmarks.engines import driver, tiny_engine
from benchmarks.targets import report
from tests.support.steps import SAMPLING, decode_steps

BATCHES = 1, 3, 32
DEPTHS = 2, 8
EAGER = [("sim-310p", "auto"), ("sim-310p", "transformers"), ("sim-a2", "auto")]
OPTIONS = {"max_model_len": 256, "max_num_seqs": max(BATCHES)}


def _steps(call: Any, layers: int, vocabulary: int, **options: Any) -> dict[Any, dict[str, Any]]:
    changes = {"num_hidden_layers": layers, "vocab_size": vocabulary}
    with tiny_engine(call, "qwen3-mild", changes, **OPTIONS, **options):
        return {
            (batch, name): decode_steps(call, batch, **sampling)[-1]
            for batch in BATCHES
            for name, sampling in SAMPLING.items()
        }


def _launches(step: dict[str, Any]) -> int:
    return sum(step["launches"].values())


def main() -> None:
    print(f"Counts from the simulator: the most over batches {BATCHES} and {', '.join(SAMPLING)}")
    every = []
    with driver("sim-310p") as on_310p, driver("sim-a2") as on_a2:
        for device, backend in EAGER:
            call = on_a2 if device == "sim-a2" else on_310p
            steps = _steps(call, DEPTHS[0], 512, model_impl=backend, enforce_eager=True).values()
            most = max(max(step["by_layer"][1:]) for step in steps)
            report(f"launches a layer, {device}, {backend}", str(most), "at most 16", most <= 16)
            every += steps
        small, large = _steps(on_310p, DEPTHS[0], 512), _steps(on_310p, DEPTHS[1], 16384)
    for layers, found in zip(DEPTHS, (small, large), strict=True):
        counts = sorted(map(_launches, found.values()))
        text = f"{counts[0]} to {counts[-1]}"
        report(f"launches a replayed step, {layers} layers", text, "at most 20", counts[-1] <= 20)
        every += found.values()
    for key, limit in ("synchronizations", 1), ("copies_to_device", 2), ("format_conversions", 0):
        most = max(step[key] for step in every)
        report(f"{key.replace('_', ' ')} a step", str(most), f"at most {limit}", most <= limit)
    few, many = (max(step["bytes_to_host"] for step in x.values()) for x in (small, large))
    text = f"{few} with 512 tokens and {many} with 16,384"
    report("bytes to the host a step", text, "the same for any vocabulary", few == many)


if __name__ == "__main__":
    main()
