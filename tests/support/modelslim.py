"""Exports made by Huawei's real msmodelslim. `make modelslim` installs it beside the test's own."""

import json
import shutil
import sys
from pathlib import Path

import yaml
from safetensors.torch import load_file

from tests.support.models import letter_tokenizer
from tests.support.processes import ROOT, succeed

_TOOL = ROOT / ".venvs" / "modelslim"  # it needs an older transformers than vLLM does
_SENTENCES = (
    "The ferry leaves at nine, and the harbour is empty by noon.",
    "for row in table:\n    total += row[2] * 1.5\n",
    "Which planet is nearest to the Sun? Mercury is, then Venus.",
    "17, 34, 51, 68, 85, 102 (each is 17 more than the last).",
    "Dear neighbour, thank you for watering the plants while we were away!",
    "A glacier moves a few metres a year; its ice may be older than any written record, and "
    "holds bubbles of the air of that time, which QUIZZICAL scientists melt & weigh.",
)
_CHAT = "<|vision_start|><|image_pad|><|vision_end|>{{ messages[0].content[1].text }}"
C8 = {
    "type": "dynamic_cache",
    "qconfig": {"scope": "per_channel", "dtype": "int8", "symmetric": True, "method": "minmax"},
    "include": ["*"],
}
_INPUT_SCOPES = {
    "W8A8": "per_tensor",
    "W8A8_DYNAMIC": "per_token",
    "W8A8_MIX": "pd_mix",
    "W4A8_DYNAMIC": "per_token",
    "W8A16": None,
}


def linear_step(label, *include, exclude=()):
    """A recipe's step that gives layers this label."""
    dtype, method = ("int4", "ssz") if label.startswith("W4") else ("int8", "minmax")
    config = {
        "weight": {"scope": "per_channel", "dtype": dtype, "symmetric": True, "method": method}
    }
    if scope := _INPUT_SCOPES[label]:
        symmetric = scope == "per_token"
        config["act"] = {
            "scope": scope,
            "dtype": "int8",
            "symmetric": symmetric,
            "method": "minmax",
        }
    chosen = {"include": list(include or "*"), "exclude": ["lm_head", "*.gate", *exclude]}
    return {"type": "linear_quant", "qconfig": config} | chosen


def save_for_the_tool(model, folder):
    model.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] == "qwen3_moe":  # its older name, which published models have
        config["num_experts"] = config.pop("num_local_experts")
    (folder / "config.json").write_text(json.dumps(config))
    save_tokenizer_for_the_tool(folder)


def save_tokenizer_for_the_tool(folder):
    letter_tokenizer().backend_tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        **dict.fromkeys(("eos_token", "pad_token"), "<|endoftext|>"),
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def command_line(source, target, adapter, steps, texts=_SENTENCES, *, in_parts=True):
    """Writes the recipe that it names. `adapter` is the tool's --model_type; `texts` calibrate."""
    texts_file, recipe = (Path(f"{target}.{suffix}") for suffix in ("jsonl", "yaml"))
    texts_file.write_text("".join(json.dumps({"inputs_pretokenized": t}) + "\n" for t in texts))
    saver = {"type": "ascendv1_saver", "part_file_size": 4 if in_parts else 0}
    spec = {"process": steps, "dataset": str(texts_file), "save": [saver]}
    recipe.write_text(yaml.safe_dump({"apiversion": "modelslim_v1", "spec": spec}))
    flags = {
        "model_type": adapter,
        "model_path": source,
        "save_path": target,
        "config_path": recipe,
        "device": "cpu",
        "trust_remote_code": False,
    }
    return ["msmodelslim", "quant", *(f"--{flag}={value}" for flag, value in flags.items())]


def published_steps(recipe):
    """Return the steps of one of the recipes that come with the tool."""
    path = _TOOL / "msmodelslim" / "lab_practice" / recipe
    return yaml.safe_load(path.read_text())["spec"]["process"]


def export_with_pictures(source, target, adapter, steps):
    """Runs an adapter of the Qwen3-VL family, which calibrates on the tool's own two pictures."""
    shutil.copytree(source, older := Path(f"{target}-floats"))
    # The tool's transformers needs these files as the published models have them.
    config = json.loads((older / "config.json").read_text())
    text = config["text_config"]
    text["rope_scaling"] = text.pop("rope_parameters")
    text["rope_theta"] = text["rope_scaling"].pop("rope_theta")
    text["tie_word_embeddings"] = config["tie_word_embeddings"]
    text["num_experts"] = text.get("num_experts") or text.get("num_local_experts")
    parts = json.loads((older / "processor_config.json").read_text())
    (older / "processor_config.json").unlink()
    names = load_file(older / "model.safetensors")
    files = {
        "config.json": config,
        "tokenizer_config.json": {"tokenizer_class": "Qwen2TokenizerFast"},
        "chat_template.json": {"chat_template": _CHAT},
        "preprocessor_config.json": parts["image_processor"],
        "video_preprocessor_config.json": parts["video_processor"],
        "model.safetensors.index.json": {"weight_map": dict.fromkeys(names, "model.safetensors")},
    }
    for name, entries in files.items():
        (older / name).write_text(json.dumps(entries))
    command = command_line(older, target, adapter, steps)
    recipe = yaml.safe_load((file := Path(f"{target}.yaml")).read_text())
    recipe["spec"] |= {"dataset": "calibImages", "default_text": _SENTENCES[0]}
    file.write_text(yaml.safe_dump(recipe | {"apiversion": "multimodal_vlm_modelslim_v1"}))
    run_tool(command)
    for name in "config.json", "tokenizer_config.json", "processor_config.json":
        (target / name).unlink(missing_ok=True)
        shutil.copy(source / name, target)
    return target


def run_tool(*command_lines, setup="", newer_transformers=False):
    """In one process, as most of an export's time goes to imports. `setup` is code to run first.

    With `newer_transformers` the tool gets vLLM's, for a model that its own lacks.
    """
    assert _TOOL.is_dir(), "Run `make modelslim`."
    # The tool collects garbage after each layer, which would take most of the rest.
    code = "import gc, sys; gc.disable(); gc.collect = lambda: 0\n"
    code += f"sys.path.append(sys.path.pop(sys.path.index({str(_TOOL)!r})))\n" * newer_transformers
    code += "from msmodelslim.cli.__main__ import main\n"
    code += f"{setup}\nfor sys.argv in {command_lines!r}: main()"
    succeed(sys.executable, "-c", code, env={"PYTHONPATH": _TOOL})
