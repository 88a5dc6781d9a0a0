"""Keys and objects. What users have stored must open in every later release."""

import hashlib
import json
import shutil
import struct
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from ascend_overlay.connectors.cache_groups import CacheGroup
from ascend_overlay.connectors.hashing import PrefixHashes, identify_folder
from ascend_overlay.connectors.jobs import TransferJob, TransferSpec
from ascend_overlay.connectors.pool.format import formats_of
from ascend_overlay.connectors.pool.io import ObjectIO, Objects
from ascend_overlay.connectors.pool.settings import read_store_settings
from ascend_overlay.connectors.pool.store import Store
from tests.support.tagged_caches import Whole, empty_worker

GROUP = CacheGroup(4, 7, False)
TENSORS = [Whole(f"layers.{n}.attn", part, 4, [(2, 3 + part)]) for n in (10, 2) for part in (0, 1)]
SHARD = [each.share(1, 2) for each in TENSORS]
# Format 1. Never change these: add a version, and a migration.
GOLDEN_KEY = (
    "ascend-overlay:1:f502e58447d73d6f330308989fea0c2e:b9872d43aad390eb:window8:4:"
    "419f4af41d2e159f8b8184fcdf19e5ab40d6156b9ca27facc13b81daf136a73c"
)
GOLDEN_OBJECT = (
    "6465666768696a6b6c6d6e6f00000000969798999a9b9c9d9e9fa0a1a2a3a4a5812ebee3b62adb20"
    "000102030405060708090a0b0000000032333435363738393a3b3c3d3e3f4041199d2c5289fdadf3"
)


def _request(tokens=range(12), **changes):
    fields = {"cache_salt": None, "lora_request": None, "mm_features": [], "prompt_embeds": None}
    return SimpleNamespace(all_token_ids=list(tokens), **fields | changes)


def _save_model(folder):
    folder.mkdir()
    (folder / "config.json").write_text('{"model_type": "llama", "_name_or_path": "here"}')
    weights = {"small": torch.arange(6).short(), "large": torch.arange(9000).int()}
    save_file(weights, folder / "model.safetensors")
    return folder


def _identity(folder, **settings):
    return identify_folder(folder, settings, folder)


def test_the_key_and_the_object_are_frozen(deployment, cpu, tmp_path):
    model = _identity(_save_model(tmp_path / "model"))
    (format,) = formats_of(model, "torch.float16", [GROUP], SHARD)
    key = format.key(PrefixHashes(_request(), 4)[8])
    caches, copier = empty_worker(cpu, SHARD, 2)
    for number, tensor in enumerate(tensor for cache in caches.values() for tensor in cache):
        tensor[1] = torch.arange(tensor[1].numel()).view_as(tensor[1]) + 50 * number
    store = Store(read_store_settings(deployment.master().env)[0], 2**26)
    deployment.callback(store.close)
    job = TransferJob(TransferSpec(0, ({1: 1},), None))
    ObjectIO(store, copier, 0).save(job, Objects(format, {key: 1}), None)
    stored = store._client.get(key)
    assert (key, stored.hex()) == (GOLDEN_KEY, GOLDEN_OBJECT)

    # As docs/internals/pool-format.md has it.
    tokens = hashlib.sha256(struct.pack("<8I", *range(8))).hexdigest()
    assert key.endswith(hashlib.sha256(f'["{tokens}", null, null, []]'.encode()).hexdigest())
    seed = int.from_bytes(hashlib.sha256(key.encode()).digest()[:8], "little")
    for start, layer in (0, "layers.2.attn"), (40, "layers.10.attn"):
        keys, values = (tensor[1].numpy().tobytes() for tensor in caches[layer])
        data = keys + bytes(4) + values
        check = (sum(struct.unpack("<4Q", data)) + seed + start) % 2**64
        assert stored[start : start + 40] == data + struct.pack("<Q", check)


def test_whatever_changes_the_values_changes_the_hash():
    def picture(name, offset):
        return [
            SimpleNamespace(identifier=name, mm_position=SimpleNamespace(offset=offset, length=2))
        ]

    def lora(name, path):
        return SimpleNamespace(lora_name=name, lora_path=path)

    requests = [
        _request(),
        _request([9, *range(1, 12)]),
        *(_request(cache_salt=salt) for salt in "ab"),
        *(_request(lora_request=lora(*names)) for names in ("aa", "ab")),
        *(_request(mm_features=picture(*own)) for own in (("a", 1), ("b", 1), ("a", 7))),
    ]
    assert len({PrefixHashes(request, 4)[8] for request in requests}) == len(requests)
    later = _request([*range(8), 0, 0], mm_features=picture("a", 8))
    assert PrefixHashes(later, 2)[8] == PrefixHashes(_request(), 8)[8]


def test_the_layout_is_in_the_key_and_vllms_grouping_is_not():
    def prefix(shard=SHARD, dtype="float16", groups=(GROUP,)):
        (format,) = formats_of("model", dtype, groups, shard)
        return format.prefix

    others = [
        prefix(dtype="bfloat16"),
        prefix([each.share(0, 2) for each in TENSORS]),
        prefix([each._replace(dtype="int8") for each in SHARD]),
        prefix([each._replace(order="NZ tiles") for each in SHARD]),
        prefix(groups=[CacheGroup(4, None, False)]),
        prefix(groups=[CacheGroup(8, 7, False)]),
    ]
    assert len({prefix(), *others}) == 7
    regrouped = [each._replace(group=each.layer == "layers.2.attn") for each in reversed(SHARD)]
    assert prefix(regrouped, groups=[GROUP, GROUP]) == prefix()


def test_a_copy_is_the_same_model_however_it_is_stored(tmp_path):
    original = _save_model(tmp_path / "original")
    (copy := tmp_path / "copy").mkdir()
    (copy / "config.json").write_text(
        json.dumps({"_name_or_path": "x", "model_type": "llama"}, indent=4)
    )
    for name, weight in load_file(original / "model.safetensors").items():
        save_file({name: weight}, copy / f"{name}.safetensors")
    assert _identity(copy) == _identity(original) != _identity(original, overrides={"a": 1})


@pytest.mark.parametrize("changed", ["small", "large", "config", "labels"])
def test_any_weight_or_setting_makes_another_model(tmp_path, changed):
    original = _save_model(tmp_path / "original")
    copy = shutil.copytree(original, tmp_path / "copy")
    weights = load_file(original / "model.safetensors")
    if changed in weights:
        weights[changed][-1] += 1
        save_file(weights, copy / "model.safetensors")
    else:
        name = "config.json" if changed == "config" else "quant_model_description.json"
        (copy / name).write_text('{"model_type": "llama", "other": 1}')
    assert _identity(copy) != _identity(original)
