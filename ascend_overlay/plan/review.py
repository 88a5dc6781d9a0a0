"""Runs `vllm serve`'s own checks on a command line, and corrects it until they find nothing new."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from unittest import mock

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.usage.usage_lib import UsageContext

from ascend_overlay.blockers import Blocker, Edits, Ignored, blockers_of, in_order
from ascend_overlay.devices.selection import current_device
from ascend_overlay.plan.architecture import blockers_by_name
from ascend_overlay.plan.command_line import CommandLine
from ascend_overlay.plan.devices import TENSOR, Heads, empty_stages, missing_cards, uneven_heads
from ascend_overlay.plan.parsing import front_end_blockers, serve_parser
from ascend_overlay.runner.admission.compared import caution_for, compared, refused
from ascend_overlay.runner.config import flags

_MAX_ROUNDS = 8  # one correction can bring the next blocker to light
_SECRETS = {"--api-key": "VLLM_API_KEY", "--hf-token": "HF_TOKEN"}
_HOST_NOTE = (
    "Mooncake, the pool's file and master, and the peers' addresses were not checked. "
    "`vllm serve` does that on the serving host."
)


@dataclass
class Review:
    words: list[str]  # of the corrected line
    blockers: list[Blocker] = field(default_factory=list)
    ignored: list[Ignored] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def review(words: Sequence[str], flags_only: bool, architecture: str | None = None) -> Review:
    """Review `[NAME=VALUE ...] vllm serve ...` for the device of this process."""
    given, parser = CommandLine.read(words), serve_parser()
    try:
        line = parser.with_config_file(given)
    except Exception as error:  # of the file, or of YAML
        fix = "Give --config a YAML file with a line `flag: value` for each flag."
        return Review(given.words(), [replace(x, fix=fix) for x in blockers_of(error, "--config")])
    result = latest = _review_once(line, flags_only, architecture)
    for _ in range(_MAX_ROUNDS):
        corrected = parser.editor.edited(line, edits_of(latest.blockers))
        if corrected == line:
            break
        line, latest = corrected, _review_once(corrected, flags_only, architecture)
        result.blockers += latest.blockers
    was_edited = bool(edits_of(result.blockers))
    ignored = list(dict.fromkeys(result.ignored + latest.ignored))
    words = (line if was_edited else given).words()
    return Review(words, in_order(result.blockers), ignored, latest.notes)


def without_secrets(found: Review, given: Sequence[str]) -> Review:
    """Put a variable in the place of each secret that the line has got from a --config file."""
    editor, line = serve_parser().editor, CommandLine.read(found.words)
    before, after = (editor.by_flag(x.arguments) for x in (CommandLine.read(given), line))
    for flag, variable in _SECRETS.items():
        if after.get(name := editor.destination(flag)) != before.get(name):
            line = editor.edited(line, {flag: f"${{{variable}:?}}"})
            note = f"The --config file's {flag} is not printed. Set {variable} to it."
            found = replace(found, words=line.words(), notes=[*found.notes, note])
    return found


def edits_of(blockers: Sequence[Blocker]) -> Edits:
    return {name: value for each in blockers for name, value in each.edits.items()}


def _review_once(line: CommandLine, flags_only: bool, architecture: str | None) -> Review:
    parsed, rejected = serve_parser().parse(line.arguments)
    result = Review(line.words(), rejected)
    if parsed is None:
        return result
    result.blockers += front_end_blockers(parsed)
    model = parsed.model
    if flags_only:  # offline, vLLM would look for it in the cache
        parsed.model, parsed.tokenizer = os.curdir, None
    with mock.patch.dict(os.environ, line.variables), flags.away_from_host():
        try:
            arguments = AsyncEngineArgs.from_cli_args(parsed)
            if arguments.kv_transfer_config:
                result.notes.append(_HOST_NOTE)
            found, result.ignored = flags.review_flags(arguments, current_device())
            result.blockers += found
            if flags_only:
                result.blockers += blockers_by_name(architecture, arguments, current_device())
            else:
                architecture = _resolve(arguments, parsed.headless, result.blockers)
        except Exception as error:  # whatever `vllm serve` would have ended with
            result.blockers += blockers_of(error, model)
    if flags_only and architecture and architecture not in compared() | refused():
        result.notes.append(
            f"{architecture} has not been tried on this overlay, and start-up may refuse one of "
            "its layers. Plan the model itself to find out."
        )
    elif architecture and architecture not in refused() and (caution := caution_for(architecture)):
        result.notes.append(caution)
    return result


def _resolve(arguments: AsyncEngineArgs, is_headless: bool, found: list[Blocker]) -> str:
    """Let vLLM read the model's config as at a start, and return the architecture."""
    # A reasoning parser would fetch the tokenizer.
    arguments.skip_tokenizer_init, arguments.reasoning_parser = True, ""
    arguments.reasoning_config = None
    arguments.structured_outputs_config = replace(
        arguments.structured_outputs_config, reasoning_parser=""
    )
    if arguments.tensor_parallel_size > 1:
        with suppress(Exception):  # which comes again below, with every other reason
            heads = Heads.of(arguments.create_model_config())
            for each in uneven_heads(heads, arguments.tensor_parallel_size):
                found.append(each)
                arguments.tensor_parallel_size = int(each.edits[TENSOR] or 1)
    config = arguments.create_engine_config(UsageContext.OPENAI_API_SERVER, is_headless)
    found += empty_stages(config.model_config, arguments.pipeline_parallel_size)
    found += missing_cards(config.parallel_config)
    return str(config.model_config.architectures[0])
