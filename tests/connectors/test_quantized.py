"""A quantized model's int8 cache crosses between servers."""

from tests.support.deployment import PUSH, connector
from tests.support.engines import disaggregate
from tests.support.models import random_prompts
from tests.support.quantized_agreement import MEAN_LOGPROB_ERROR, end_to_end_error


def test_glm_in_w8a8_with_c8_through_the_layerwise_connector(deployment, export):
    folder = export("glm4-moe-c8")
    prefiller, decoder = (
        deployment.engine("sim-a2", folder, connector(PUSH, role))
        for role in ("producer", "consumer")
    )
    answers = disaggregate(PUSH, [prefiller], [decoder], random_prompts([257, 129], seed=0), 8)
    assert decoder.loaded_tokens() == 256 + 128
    # 2 layers, K and V, and 2 heads of 128, in a byte each.
    assert decoder.metric("ascend_kv_transfer_bytes", direction="in") == (256 + 128) * 1024
    assert end_to_end_error(folder, answers, True) < MEAN_LOGPROB_ERROR
