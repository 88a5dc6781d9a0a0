"""`plan` gives every blocker of a command line and corrects it, from `vllm serve`'s own checks."""

import json
import shlex
import sys
from types import SimpleNamespace

import pytest
import yaml

from ascend_overlay.errors import OverlayError
from ascend_overlay.plan.command_line import CommandLine
from ascend_overlay.runner.config.vllm_ascend import review_settings
from tests.support.models import tiny_config
from tests.support.processes import ROOT

pytestmark = pytest.mark.serving

PULL = {"kv_connector": "MooncakeConnectorV1", "kv_role": "kv_consumer"}
POOL = {"kv_connector": "AscendStoreConnector", "kv_role": "kv_both"}
MTP = {"method": "deepseek_mtp", "num_speculative_tokens": 3}


def _json(**fields):
    return shlex.quote(json.dumps(fields))


def _review(words, flags_only, architecture):
    from ascend_overlay.plan.review import review, without_secrets

    # Review's module cannot be imported in a process that has no device.
    return SimpleNamespace(**vars(without_secrets(review(words, flags_only, architecture), words)))


@pytest.fixture
def plan(driver):
    def run(flags, device="sim-310p", architecture=None, model=None, variables=""):
        words = shlex.split(f"{variables} vllm serve {model or 'no/such-model'} {flags}")
        result = driver(device)(_review, words, model is None, architecture)
        result.line = CommandLine.read(result.words)
        result.flags = shlex.join(result.line.arguments[1:])
        result.whats = [each.what for each in result.blockers]
        return result

    return run


@pytest.mark.parametrize(
    ("device", "architecture", "flags"),
    [
        (
            "sim-a2",
            "DeepseekV3ForCausalLM",
            "-dp 2 -tp 8 --enable-expert-parallel --quantization ascend --seed -1 "
            f"--speculative_config {_json(**MTP)} --kv-transfer-config {_json(**PULL)}",
        ),
        (
            "sim-a2",
            "DeepseekV4ForCausalLM",
            "--block-size 8 --enable-auto-tool-choice --tool-call-parser deepseek_v4",
        ),
        ("sim-a2", "GlmMoeDsaForCausalLM", "--additional-config.enable_sparse_li_c8 true"),
        ("sim-310p", "Qwen3ForCausalLM", "--dtype half --load_format sharded_state -O0"),
        ("sim-310p", "Qwen3VLForSequenceClassification", "--runner pooling"),
        ("sim-310p", None, f"--kv-transfer-config {_json(**POOL)}"),
    ],
)
def test_a_line_that_starts_is_left_as_it_is(plan, device, architecture, flags):
    result = plan(flags, device, architecture)
    assert (result.blockers, result.flags) == ([], flags)


@pytest.mark.parametrize(
    ("flags", "corrected"),
    [
        ("--enable_eplb --seed 1", "--seed 1"),
        ("-dcp 2 -tp 2", "-tp 2"),
        ("--dtype float16 --dtype=bfloat16 --seed=-1", "--seed=-1"),
        ("--enable-expert-par", ""),
        ("-ep --block-size 24", ""),
        ("--swap-space 16 --port 1234", "--port 1234"),
        ("--load-format netloader", ""),
        ("--headless --api-server-count 2", "--headless"),
        ("--attention-config.backend FLASH_ATTN", ""),
        ("--profiler-config.profiler cuda", ""),
        (f"-pp 2 -sc {_json(**MTP)}", "-pp 2"),
        ("--spec-method medusa --spec-tokens 2", ""),
        (f"-sc {_json(**MTP, enable_adaptive_verification=True)}", f"-sc {_json(**MTP)}"),
        ("-sc.method ngram -sc.no-such-key 1", "-sc.method ngram"),
        (f"--speculative_config={_json(no_such_key=1)}", ""),
    ],
)
def test_each_spelling_is_corrected_and_then_passes(plan, flags, corrected):
    result = plan(flags)
    assert result.blockers
    assert all(each.what and each.why and each.fix and each.edits for each in result.blockers)
    assert result.flags == corrected
    assert plan(corrected).blockers == []


def test_a_refused_grammar_backend_takes_no_other_key_with_it(plan):
    flag = "--structured-outputs-config"
    result = plan(f"{flag} {_json(backend='lm-format-enforcer', reasoning_parser='qwen3')}")
    assert result.blockers
    assert "qwen3" in result.flags


@pytest.mark.parametrize(
    ("flags", "architecture", "expected"),
    [
        ("--tensor-paralel-size 2", None, "Did you mean --tensor-parallel-size"),
        ("-tp two", None, "invalid int value: 'two'"),
        ("--kv-transfer-config {...}", None, "--kv-transfer-config"),
        ("--additional-config []", None, "is no JSON object"),
        ("--task reward", None, "--runner pooling"),
        ("--enable-auto-tool-choice", None, "requires --tool-call-parser"),
        ("--reasoning-parser nonesuch", None, "invalid reasoning parser: nonesuch"),
        ("--config /no/such.yaml", None, "No such file"),
        ("--enable-lora --fully-sharded-loras", None, "with --fully-sharded-loras"),
        (f"--kv-transfer-config {_json(**PULL, kv_port=70000)}", None, "kv_port must be"),
        ("", "Qwen3ForCasualLM", "Did you mean Qwen3ForCausalLM"),
        ("", "BloomForCausalLM", "its attention uses alibi_slopes"),
        ("", "Gemma3ForConditionalGeneration", "bars from float16"),
        ("", "GlmMoeDsaForCausalLM", "Sparse MLA needs the compressed cache"),
        ("", "DeepseekV4ForCausalLM", "310P cannot serve"),
    ],
)
def test_what_only_the_user_can_decide_has_no_edit(plan, flags, architecture, expected):
    result = plan(flags, architecture=architecture)
    assert expected in str(result.blockers[0])
    assert (result.blockers[0].edits, result.flags) == ({}, shlex.join(shlex.split(flags)))


def test_every_blocker_comes_at_once_and_the_unfixable_first(plan):
    connector = _json(**PULL | {"kv_connector": "UCMConnector"})
    result = plan(
        f"--swap-space 4 --enable-dbo --dtype bfloat16 --kv-transfer-config {connector}",
        architecture="BloomForCausalLM",
        variables="VLLM_BATCH_INVARIANT=1",
    )
    assert result.whats == [
        *("--kv-transfer-config", "BloomForCausalLM"),
        *("--swap-space", "--enable-dbo", "VLLM_BATCH_INVARIANT", "--dtype"),
    ]
    assert str(result.line) == (
        f"VLLM_BATCH_INVARIANT=0 vllm serve no/such-model --kv-transfer-config {connector}"
    )


@pytest.mark.parametrize("flags", ["--enable-dbo", "-dcp 2", "--dtype=float32", "--swap-space=1"])
def test_a_model_after_a_flag_that_is_left_out_stays(driver, flags):
    result = driver("sim-310p")(_review, f"vllm serve {flags} MODEL -tp 2".split(), True, None)
    assert result.words == ["vllm", "serve", "MODEL", "-tp", "2"]


def test_the_flags_of_a_config_file_are_checked_and_written_out(plan, tmp_path):
    (path := tmp_path / "serve.yaml").write_text("enable-eplb: true\nmax_num_seqs: 8\n")
    result = plan(f"--config {path} --seed 1")
    assert (result.whats, result.flags) == (["--enable-eplb"], "--max_num_seqs 8 --seed 1")
    path.write_text("")
    (blocker,) = plan(f"--config {path}").blockers
    assert blocker.fix.startswith("Give --config a YAML file")


def test_the_kubernetes_example_has_no_blocker(driver):
    deployment, _ = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    result = driver("sim-a2")(_review, container["args"], True, "Qwen3ForCausalLM")
    assert (result.blockers, result.ignored) == ([], [])


def test_the_secrets_of_a_config_file_are_not_written_out(plan, tmp_path):
    (path := tmp_path / "serve.yaml").write_text("api-key: [s3cret, s3cret2]\nhf_token: s3cret\n")
    assert plan(f"--config {path}").flags == f"--config {path}"
    result = plan(f"--config {path} --enable-eplb")
    assert "s3cret" not in str(vars(result))
    assert str(result.line).endswith('--api-key "${VLLM_API_KEY:?}" --hf-token "${HF_TOKEN:?}"')
    assert plan("--api-key own --enable-eplb").flags == "--api-key own"


def test_each_setting_of_vllm_ascend_has_its_status(plan):
    keys = _json(enable_cpu_binding=True, scheduler_config={"enable_balance_scheduling": True}, x=1)
    result = plan(f"--additional-config {keys}", variables="VLLM_ASCEND_ENABLE_NZ=2")
    assert {each.what.split()[-1]: each.status for each in result.ignored} == {
        "enable_cpu_binding": "done anyway",
        "scheduler_config.enable_balance_scheduling": "lacking",
        "x": "unknown",
        "VLLM_ASCEND_ENABLE_NZ": "done otherwise",
    }
    assert result.blockers == []


def test_a_setting_whose_loss_shows_in_the_answers_says_so():
    keys = {"enable_sparse_sfa_c8": True, "rl_config": {"enable_batch_invariant": True}}
    assert ["may differ" in each.why for each in review_settings(keys, {})] == [True, True]


def _network_events(words):
    events, watched = [], ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname")
    sys.addaudithook(lambda event, values: event in watched and events.append((event, str(values))))
    return _review(words, False, None).blockers, list(events)


def test_no_connection_is_opened_and_no_name_looked_up(driver, checkpoint):
    pull = PULL | {"kv_connector_extra_config": {"allowed_peers": ["localhost"]}}
    extra = {"connectors": [pull, POOL]}
    both = _json(kv_connector="MultiConnector", kv_role="kv_both", kv_connector_extra_config=extra)
    line = (
        f"MOONCAKE_MASTER=127.0.0.1:1 vllm serve {checkpoint('qwen3')} --kv-transfer-config {both}"
    )
    with driver("sim-310p").borrow() as call:
        assert call(_network_events, shlex.split(line)) == ([], [])


def _serve(model, flags):
    from vllm import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parsed = parser.parse_args(["--model", str(model), "--skip-tokenizer-init", *flags.split()])
    return EngineArgs.from_cli_args(parsed).create_engine_config().model_config.max_model_len


def test_a_start_gives_the_reasons_of_flags_and_model_at_once_as_plan_does(plan, driver, tmp_path):
    config = tiny_config("qwen3", architectures=["Qwen3ForCausalLM"], max_position_embeddings=2**20)
    config.save_pretrained(tmp_path)
    flags = "--enable-dbo --dtype bfloat16 --prefix-match-unit 16 --block-size 24"
    with pytest.raises(OverlayError, match=r"^4 reasons: \(1\)") as refusal:
        driver("sim-310p")(_serve, tmp_path, flags)
    result = plan(f"{flags} --reasoning-parser qwen3", model=tmp_path)
    assert result.blockers[:4] == refusal.value.blockers
    assert result.whats == [*flags.split()[:2], *flags.split()[3::2], "--max-model-len"]
    assert result.flags == "--reasoning-parser qwen3 --max-model-len 655232"
    assert driver("sim-310p")(_serve, tmp_path, "--max-model-len 655232") == 655232


@pytest.mark.parametrize(("heads", "given", "fitting"), [((4, 2), 3, 2), ((40, 8), 5, 4)])
def test_a_parallel_size_must_divide_the_heads(plan, tmp_path, heads, given, fitting):
    sizes = dict(zip(["num_attention_heads", "num_key_value_heads"], heads, strict=True))
    tiny_config("qwen3", architectures=["Qwen3ForCausalLM"], **sizes).save_pretrained(tmp_path)
    result = plan(f"-tp {given}", model=tmp_path)
    assert result.whats == ["--tensor-parallel-size"]
    assert result.flags == f"--tensor-parallel-size {fitting}"


def test_each_stage_needs_a_layer(plan, checkpoint):
    assert plan("-pp 4", model=checkpoint("qwen3")).flags == "--pipeline-parallel-size 2"


def test_each_worker_needs_a_visible_card(plan, checkpoint):
    listed = "ASCEND_RT_VISIBLE_DEVICES"
    assert plan("-tp 2", model=checkpoint("qwen3"), variables=f"{listed}=3").whats == [listed]
    assert plan("-tp 2", model=checkpoint("qwen3"), variables=f"{listed}=3,4").whats == []


def test_what_vllm_refuses_of_the_model_is_a_blocker(plan, checkpoint, tmp_path):
    (blocker,) = plan("--max-model-len 1000000", model=checkpoint("qwen3")).blockers
    assert "is greater than the derived max_model_len" in blocker.why
    assert "input_value" not in blocker.why
    assert plan("--enable-dbo", model=tmp_path).whats == [str(tmp_path), "--enable-dbo"]
