"""Wrong blocks reach no answer, although the scheduler hears of them a step late."""

from types import SimpleNamespace

import pytest

BLOCK = 16
PROMPT = list(range(100, 160))
UNIT = 4  # of a hybrid's prefix matches


def _hybrid_scheduler():
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.structured_output import StructuredOutputManager

    from ascend_overlay.patches.cache_probing import attention_group, recurrent_group
    from ascend_overlay.patches.probing import tiny_config

    config = tiny_config()
    config.scheduler_config.async_scheduling = True
    cache = config.cache_config
    cache.num_gpu_blocks, cache.block_size, cache.mamba_cache_mode = 32, BLOCK, "align"
    plan = KVCacheConfig(32, [], [attention_group("a"), recurrent_group("m")])
    grammars = StructuredOutputManager(config)
    return AsyncScheduler(config, plan, grammars, BLOCK, hash_block_size=UNIT)


class _Steps:
    """vLLM's asynchronous scheduler, with made-up outputs."""

    def __init__(self, is_hybrid=False):
        from ascend_overlay.patches.probing import tiny_scheduler

        self.unit = UNIT if is_hybrid else BLOCK
        self.scheduler = (
            _hybrid_scheduler() if is_hybrid else tiny_scheduler(is_async=True, num_blocks=32)
        )

    def add(self, name, tokens):
        from vllm import SamplingParams
        from vllm.utils.hashing import sha256
        from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
        from vllm.v1.request import Request

        init_none_hash(sha256)
        hasher = get_request_block_hasher(self.unit, sha256)
        request = Request(name, tokens, SamplingParams(max_tokens=4), None, block_hasher=hasher)
        self.scheduler.add_request(request)
        return request

    def launch(self):
        step = self.scheduler.schedule()
        requests = {name: self.scheduler.requests[name] for name in step.num_scheduled_tokens}
        written = {}
        for name, request in requests.items():
            tables = self.scheduler.kv_cache_manager.get_block_ids(name)
            start = request.num_computed_tokens - step.num_scheduled_tokens[name]
            written[name] = {block for table in tables for block in table[start // BLOCK :]} - {0}
        tokens = [[] if request.is_prefill_chunk else [1] for request in requests.values()]
        return SimpleNamespace(step=step, written=written, tokens=tokens)

    def finish(self, launched, overflowed=(), unloaded=()):
        from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput

        from ascend_overlay.runner.sample.request_failures import NonFiniteReport

        output = ModelRunnerOutput(list(launched.written), launched.tokens)
        if overflowed:
            output.num_nans_in_logits = report = NonFiniteReport(dict.fromkeys(overflowed, 1))
            report.written_blocks = frozenset().union(*map(launched.written.get, overflowed))
        if unloaded:
            self.scheduler.recompute_kv_load_failures = True
            blocks = set().union(*map(launched.written.get, unloaded))
            output.kv_connector_output = KVConnectorOutput(invalid_block_ids=blocks)
        self.scheduler.update_from_output(launched.step, output)

    def abort(self, name):
        from vllm.v1.request import RequestStatus

        self.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)

    def preempt(self, request):
        self.scheduler.running.remove(request)
        self.scheduler._preempt_request(request, 0.0)

    def cached(self):
        pool = self.scheduler.kv_cache_manager.block_pool
        return {block.block_id for block in pool.blocks if block.block_hash}


def _a_later_step_hits_the_blocks(fault):
    steps = _Steps()
    steps.add("first", PROMPT[:32])
    one = steps.launch()
    second, bystander = steps.add("second", PROMPT[:50]), steps.add("bystander", [5] * 20)
    two = steps.launch()
    assert two.step.num_scheduled_tokens["second"] == 50 - 32
    steps.finish(one, **{fault: ["first"]})
    assert steps.cached() <= two.written["bystander"]
    three = steps.launch()
    assert one.written["first"] | two.written["second"] <= set(three.step.new_block_ids_to_zero)
    steps.finish(two, overflowed=["second"])  # on a chip that has NaN
    assert (list(second.output_token_ids), second.is_finished()) == ([], False)
    assert (list(bystander.output_token_ids), bystander.num_preemptions) == ([1], 0)


def _the_writer_is_aborted_with_a_further_chunk_in_flight(fault):
    steps = _Steps()
    steps.scheduler.max_num_scheduled_tokens = 32
    steps.add("first", PROMPT)
    one, two = steps.launch(), steps.launch()
    assert steps.cached() & two.written["first"]
    steps.abort("first")
    steps.finish(one, **{fault: ["first"]})
    assert not steps.cached()


def _a_reader_is_aborted(fault):
    steps = _Steps()
    steps.add("first", PROMPT[:32])
    one = steps.launch()
    steps.add("second", PROMPT)
    two = steps.launch()
    assert steps.cached() & two.written["second"]
    steps.abort("second")
    steps.finish(one, **{fault: ["first"]})
    assert not steps.cached()


def _a_reader_is_preempted_with_its_token_in_flight(fault):
    steps = _Steps()
    steps.add("first", PROMPT[:32])
    second = steps.add("second", PROMPT[:40])
    one = steps.launch()
    assert one.tokens == [[1], [1]]
    steps.preempt(second)
    steps.finish(one, **{fault: ["first"]})
    assert (list(second.output_token_ids), second.is_finished()) == ([], False)


def _after_a_wait_for_a_transfer(fault, length):
    steps = _Steps()
    steps.add("first", PROMPT[:32])
    one = steps.launch()
    # As for a load, it takes its hit and is not scheduled.
    second, manager = steps.add("second", PROMPT[:length]), steps.scheduler.kv_cache_manager
    hit, second.num_computed_tokens, *_ = manager.get_computed_blocks(second)
    manager.allocate_slots(second, 1, 32, hit, delay_cache_blocks=True)
    steps.finish(one, **{fault: ["first"]})
    two = steps.launch()
    assert two.step.num_scheduled_tokens["second"] == length - 32
    return steps, second, two


def _a_reader_waits_for_a_transfer_meanwhile(fault):
    steps, second, two = _after_a_wait_for_a_transfer(fault, 40)
    steps.finish(two)
    assert (list(second.output_token_ids), second.num_preemptions) == ([], 1)
    steps.finish(steps.launch())
    assert (list(second.output_token_ids), second.num_preemptions) == ([1], 1)


def _such_a_reader_is_aborted(fault):
    steps, _, two = _after_a_wait_for_a_transfer(fault, len(PROMPT))
    assert steps.cached() & two.written["second"]
    steps.abort("second")
    steps.finish(two)
    assert steps.cached() <= two.written.get("first", set())  # which starts over after a load


def _the_prefix_cache_gets_a_copy_of_the_state(fault):
    steps = _Steps(is_hybrid=True)
    steps.add("first", PROMPT[:10])
    one, two = steps.launch(), steps.launch()
    ((source, copy),) = two.step.kv_cache_block_copies
    assert source in one.written["first"]
    assert copy in steps.cached() - two.written["first"]
    steps.finish(one, **{fault: ["first"]})
    assert not steps.cached()


def _a_reader_holds_only_copies(fault):
    steps = _Steps(is_hybrid=True)
    steps.add("first", PROMPT[:10])
    one = steps.launch()
    steps.abort("first")
    second = steps.add("second", PROMPT[:11])
    two = steps.launch()
    assert two.step.num_scheduled_tokens["second"] == 11 - 8
    assert two.written["second"] == {copy for _, copy in two.step.kv_cache_block_copies}
    steps.finish(one, **{fault: ["first"]})
    steps.finish(two)
    assert (list(second.output_token_ids), second.num_preemptions) == ([], 1)


@pytest.mark.serving
@pytest.mark.parametrize("fault", ["overflowed", "unloaded"])
@pytest.mark.parametrize(
    "scenario",
    [
        _a_later_step_hits_the_blocks,
        _the_writer_is_aborted_with_a_further_chunk_in_flight,
        _a_reader_is_aborted,
        _a_reader_is_preempted_with_its_token_in_flight,
        _a_reader_waits_for_a_transfer_meanwhile,
        _such_a_reader_is_aborted,
        _the_prefix_cache_gets_a_copy_of_the_state,
        _a_reader_holds_only_copies,
    ],
)
def test_what_was_computed_from_wrong_blocks_is_dropped(driver, scenario, fault):
    with driver("cpu").borrow() as call:
        call(scenario, fault)
