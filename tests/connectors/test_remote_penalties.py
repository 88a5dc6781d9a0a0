"""The decoder's card penalises a prompt that it never computed."""

from tests.support import engines
from tests.support.deployment import PULL, connector
from tests.support.models import random_prompts


def _penalise_every_request(biases):
    add = engines._engine.add_request

    def add_request(request_id, prompt, params, **others):
        params.repetition_penalty, params.logit_bias = 10.0, biases
        add(request_id, prompt, params, **others)

    engines._engine.add_request = add_request


def test_token_counts_are_right_after_a_remote_prefill(deployment, checkpoint):
    prefiller, decoder = (
        deployment.engine("sim-310p", checkpoint("qwen3"), connector(PULL, role))
        for role in ("producer", "consumer")
    )
    # Each token loses to the next once it has been seen, and the first is in the prompt.
    decoder._call(_penalise_every_request, {1: 100, 2: 80, 3: 60, 4: 40})
    prompt = [1, *random_prompts([140], seed=0)[0]]
    (answer,) = engines.disaggregate(PULL, [prefiller], [decoder], [prompt], 3)
    assert decoder.loaded_tokens() == 140
    assert answer.tokens == [2, 3, 4]
