"""Our `ngram` and `suffix` drafters against vLLM's own tests of its Triton ones, from the sdist.

Those files skip themselves without a GPU, so only their functions are loaded. The classes here
stand for vLLM's speculators, and pad a short draft with the last token as those do.
"""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ascend_overlay.runner.spec_decode.drafter import NO_DRAFT, DraftStep, drafter_class
from tests.support import upstream_functions

pytestmark = pytest.mark.serving

# These read the insides of vLLM's classes, or test adaptive verification or new weights, which are
# refused.
NOT_APPLICABLE = (
    "test_adaptive_",
    "test_construction_",
    "test_corpus_wraps_",
    "test_document_counter_",
    "test_ingestion_",
    "test_propose_signature_",
    "test_reset_state_",
    "test_reused_slot_",
    "test_short_tree_depth_",
)


class Speculator:
    method = "suffix"
    block_l, n_blocks = 0, 1  # the tiling of vLLM's kernel

    def __init__(self, config, device, req_states):
        self.req_states, self.max_num_reqs = req_states, len(req_states.total_len.gpu)
        states = SimpleNamespace(
            all_token_ids=req_states.all_token_ids.gpu,
            total_len=req_states.total_len.gpu,
            prompt_len_np=req_states.prompt_len.np,
        )
        config.num_speculative_tokens = config.speculative_config.num_speculative_tokens
        runner = SimpleNamespace(vllm_config=config, req_states=states)
        self._drafter = drafter_class(self.method)(runner)

    def on_requests_finished(self, req_ids):
        for req_id in sorted(req_ids):
            self._drafter.remove_request(self.req_states.req_id_to_index[req_id], is_finished=True)

    def propose(self, *args, **kwargs):
        names = "input_batch", *"____", "num_sampled", "_", "last_sampled"
        given = dict(zip(names, args, strict=False)) | kwargs
        slots = given["input_batch"].idx_mapping.numpy()
        context_lens = self.req_states.total_len.gpu.numpy()[slots] - 1
        batch, is_sampled = SimpleNamespace(idx_mapping_np=slots), given["num_sampled"].numpy() > 0
        step = DraftStep(batch, None, None, context_lens, None, is_sampled)
        drafts = torch.from_numpy(self._drafter.propose(step))
        self.num_valid = (drafts != NO_DRAFT).sum(1)
        return torch.where(drafts == NO_DRAFT, given["last_sampled"][slots], drafts)


class NgramSpeculator(Speculator):
    method = "ngram"

    def __init__(self, min_n, max_n, k, max_num_seqs=8, max_model_len=32):
        def table(*shape):
            return SimpleNamespace(gpu=torch.zeros(shape, dtype=torch.int32), np=None)

        states = SimpleNamespace(
            all_token_ids=table(max_num_seqs, max_model_len),
            total_len=table(max_num_seqs),
            prompt_len=table(),
        )
        keys = {"prompt_lookup_min": min_n, "prompt_lookup_max": max_n, "num_speculative_tokens": k}
        super().__init__(SimpleNamespace(speculative_config=SimpleNamespace(**keys)), None, states)


@pytest.mark.parametrize("name", ["test_ngram_gpu.py", "test_suffix_speculator.py"])
def test_vllms_own_tests_pass(name):
    names = {"np": np, "pytest": pytest, "torch": torch, "SimpleNamespace": SimpleNamespace}
    names |= dict.fromkeys(["VllmConfig", "RequestState", "NgramGPUSpeculator"], object)
    names |= {"DEVICE": "cpu", "SuffixSpeculator": Speculator, "_make_speculator": NgramSpeculator}
    found = upstream_functions.load(f"tests/v1/spec_decode/{name}", names)
    tests = [x for x in found if x.startswith("test_") and not x.startswith(NOT_APPLICABLE)]
    assert len(tests) >= 10
    for test in tests:
        upstream_functions.run(found[test])
