"""DeepSeek-V4's exports and its MTP layer in transformers, with no cache and no overlay code."""

import json
from functools import cache, partial
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

from tests.support.deepseek_v4_exports import in_transformers, stored_name
from tests.support.quantized_reference import Export


class _Experts(nn.Module):
    def __init__(self, export, name, limit):
        super().__init__()
        self._linear = lambda expert, part, x: export.linear(f"{name}.{expert}.{part}", x)
        self._limit = limit

    def forward(self, x, chosen, shares):
        out = torch.zeros_like(x)
        for expert in chosen.unique().tolist():
            tokens, places = torch.where(chosen == expert)
            gate = self._linear(expert, "w1", x[tokens]).clamp(max=self._limit)
            up = self._linear(expert, "w3", x[tokens]).clamp(-self._limit, self._limit)
            down = self._linear(expert, "w2", functional.silu(gate) * up)
            out[tokens] += down * shares[tokens, places, None]
        return out


def tensors_of(folder):
    return Export(folder, rename=lambda name: name)


@cache
def reference(folder, is_mtp=False):
    """Return a checkpoint's tensors, and the model or its MTP layer."""
    export = tensors_of(folder)
    for own, targets in ("mtp.0.emb.tok_emb", "embed"), ("mtp.0.head", "head"):
        export.tensors.setdefault(f"{own}.weight", export.tensors[f"{targets}.weight"])
    model = in_transformers(json.loads(Path(folder, "config.json").read_text()), is_mtp)
    for path, module in list(model.named_modules()):
        name = stored_name(f"{path}.", is_mtp).removesuffix(".")
        if name.endswith(".experts"):
            model.set_submodule(path, _Experts(export, name, model.config.swiglu_limit))
        elif export.labels.get(f"{name}.weight", "FLOAT") != "FLOAT":
            module.forward, module.weight = partial(export.linear, name), None
    for path, tensor in model.state_dict().items():
        tensor.copy_(export.tensors[stored_name(path, is_mtp)])
    return export, model


@torch.inference_mode()
def logprobs_of(folder, answer):
    """Return the logprobs from which each of an answer's tokens was drawn."""
    tokens, count = torch.tensor([answer.prompt + answer.tokens[:-1]]), len(answer.tokens)
    model = reference(str(folder))[1]
    return model(tokens, logits_to_keep=count, use_cache=False).logits[0].log_softmax(-1)


def mean_logprob_error(folder, answers):
    errors = [
        logprobs_of(folder, x)[range(len(x.tokens)), x.tokens] - torch.tensor(x.logprobs)
        for x in answers
    ]
    return torch.cat(errors).abs().mean().item()


def _run(model, tokens, streams=None):
    """Return the last logits, and the last layer's streams. `streams` replace the first's."""
    layers, found = model.model.layers, []
    with (
        layers[0].register_forward_pre_hook(lambda *_: streams),
        layers[-1].register_forward_hook(lambda _, __, out: found.append(out)),
    ):
        logits = model(torch.tensor([tokens]), logits_to_keep=1, use_cache=False).logits
    return logits[0, -1], found[0]


@torch.inference_mode()
def draft_logits(folder, text, proposals):
    """As `drafts.reference_draft_logits`."""
    export, layer = reference(str(folder), is_mtp=True)

    def project(part, x):
        weight = export.tensors[f"mtp.0.{part}norm.weight"].float()
        normed = torch.rms_norm(x, weight.shape, weight, layer.config.rms_norm_eps)
        return export.linear(f"mtp.0.{part}_proj", normed)

    whole, found = _run(reference(str(folder))[1], text)[1], []
    for length, drafts in proposals:
        streams = whole[:, : length - 1]
        for count in range(len(drafts)):
            tokens = text[1:length] + drafts[:count]
            embeddings = layer.get_input_embeddings()(torch.tensor([tokens]))
            embeddings[:, 0] = 0  # as vLLM runs it
            merged = project("e", embeddings)[:, :, None] + project("h", streams)
            logits, output = _run(layer, tokens, merged)
            found.append(logits)
            streams = torch.cat((streams, output[:, -1:]), 1)
    return torch.stack(found).unflatten(0, (len(proposals), -1))
