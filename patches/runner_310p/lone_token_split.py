from collections.abc import Callable
from typing import Any

from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState

_LAYER = "vllm.model_executor.models.deepseek_v2:DeepseekV2DecoderLayer"


def _sharing_a_lone_token(original: Callable[..., Any]) -> Callable[..., Any]:
    def forward(self: Any, positions: Any, *args: Any, **kwargs: Any) -> Any:
        outputs = original(self, positions, *args, **kwargs)
        if not self.use_sequence_parallel_moe or positions.shape[0] != 1:
            return outputs
        from vllm.distributed import tensor_model_parallel_all_gather

        return tuple(tensor_model_parallel_all_gather(x, 0)[:1] for x in outputs)

    return forward


def _probe() -> Evidence:
    from types import SimpleNamespace

    import torch
    from vllm.distributed import parallel_state
    from vllm.model_executor.models import deepseek_v2

    from ascend_overlay.patches.probing import replaced

    token, attended = torch.ones(1, 4), []

    def attend(positions: Any, x: Any, *others: Any) -> Any:
        attended.append(x)
        return x

    layer = SimpleNamespace(
        use_sequence_parallel_moe=True,
        use_mha=True,
        input_layernorm=lambda *x: x,
        self_attn=attend,
        post_attention_layernorm=lambda *x: x,
        mlp=lambda x, **_: x,
    )
    second_of_two = SimpleNamespace(
        world_size=2,
        rank_in_group=1,
        reduce_scatter=lambda x, dim: x[1:],
        all_gather=lambda x, dim: torch.cat([token, x]),
    )
    with (
        replaced(parallel_state, "_TP", second_of_two),
        replaced(deepseek_v2, "sequence_parallel_chunk", torch.zeros_like),
    ):
        states = token, token
        for _ in range(2):
            states = deepseek_v2.DeepseekV2DecoderLayer.forward(layer, torch.zeros(1), *states)
    is_lost = not torch.equal(attended[1], token)
    seen = "padding" if is_lost else "the token"
    return Evidence(is_lost, f"in a step of one token, the second worker's next layer gets {seen}")


PATCH = Patch(
    id="lone-token-split",
    family=Family.RUNNER_310P,
    kind=Kind.WRAP,
    targets={f"{_LAYER}.forward": _sharing_a_lone_token},
    versions=">=0.34.0",
    reason=(
        "With data, expert and tensor parallelism, DeepSeek gives wrong text in a step of one "
        "token. Its layers tell split tokens from whole ones by their number, which is then one "
        "either way, so every worker but the first goes on with padding. The patch gives each the "
        "token again."
    ),
    remove_when="vLLM's DeepSeek layers know whether their input is split, whatever its size.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "A step that is padded to two tokens hides it."),
    probe=_probe,
    relies_on=(f"{_LAYER}.use_sequence_parallel_moe",),
)
