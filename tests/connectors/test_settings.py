"""Settings as people write them, and as they get them wrong."""

import json
from types import SimpleNamespace

import pytest
from vllm.config import KVTransferConfig

from ascend_overlay.connectors.configuration import admit_connectors
from ascend_overlay.connectors.pool.settings import read_store_settings
from ascend_overlay.errors import OverlayError
from tests.support.deployment import POOL, PULL, PUSH, connector

FILE = {"master_server_address": "127.0.0.1:50051", "global_segment_size": "4GB"}


def _read(tmp_path, data, **environ):
    (path := tmp_path / "mooncake.json").write_bytes(data)
    return read_store_settings({"MOONCAKE_CONFIG_PATH": str(path)} | environ)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "size", ["4GB", "4 gb", " 4096MiB ", 2**32, str(2**32), 4294967296.0, "4g"]
)
def test_a_file_loads_alike_however_it_was_saved(tmp_path, encoding, size):
    text = json.dumps(FILE | {"global_segment_size": size}, indent=1).replace("\n", "\r\n")
    settings, warnings = _read(tmp_path, text.encode(encoding))
    assert (settings.global_segment_size, settings.master, warnings) == (
        2**32,
        ("127.0.0.1", 50051),
        [],
    )


@pytest.mark.parametrize(
    ("data", "named"),
    [
        (FILE | {"global_segment_size": "4 lots"}, "global_segment_size"),
        (FILE | {"global_segment_size": -1}, "global_segment_size"),
        (FILE | {"global_segment_size": True}, "global_segment_size"),
        (FILE | {"global_segment_size": float("nan")}, "Expected a size.*global_segment_size"),
        (FILE | {"protocol": "udp"}, "protocol"),
        (FILE | {"master_server_address": "127.0.0.1"}, "must be HOST:PORT"),
        ({"master_server_adress": "127.0.0.1:1"}, "Did you mean master_server_address"),
        ([], "JSON object"),
        (b'{"protocol": "tcp",\n}', "line 2"),
        (b'{"protocol": "tcp", "protocol": "rdma"}', "protocol twice"),
        (b" " * (2**20 + 1), "larger than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_names_the_file_and_the_field(tmp_path, data, named):
    with pytest.raises(OverlayError, match=f"mooncake.json.*{named}"):
        _read(tmp_path, data if isinstance(data, bytes) else json.dumps(data).encode())


def test_variables_override_the_file(tmp_path):
    variables = {"MOONCAKE_MASTER": " [::1]:7 ", "MOONCAKE_GLOBAL_SEGMENT_SIZE": "1.5 kb"}
    settings, _ = _read(tmp_path, json.dumps(FILE).encode(), **variables)
    assert (settings.master, settings.global_segment_size) == (("::1", 7), 1536)


def _admit(device, fields):
    sizes = {f"{kind}_parallel_size": 1 for kind in ("data", "tensor", "pipeline")}
    arguments = SimpleNamespace(kv_transfer_config=KVTransferConfig(**fields), **sizes)
    return list(admit_connectors(arguments, device)), arguments.kv_transfer_config


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (connector("MooncakeConnector", "both"), "Did you mean MooncakeConnectorV1"),
        (connector(PULL, "both", prefill={"tp_size": "two"}), "prefill.tp_size"),
        (connector(PULL, "both", staging_size="1kb"), "from 1MB to 8GB"),
        (connector(PULL, "both") | {"kv_port": 70000}, "kv_port"),
        (connector(POOL, "both", backend="memcache"), "the only backend is mooncake"),
        (connector(POOL, "both", use_layerwise="maybe"), "use_layerwise"),
        (connector(POOL, "both"), "MOONCAKE_MASTER"),
        (connector("MultiConnector", "both"), "needs a list"),
        (connector("MultiConnector", "both", connectors=[{"kv_connector": PULL}]), "kv_role"),
        (
            connector(
                "MultiConnector", "both", connectors=[connector(n, "both") for n in (PULL, PUSH)]
            ),
            "one prefill/decode connector",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_connector_setting_is_refused(cpu, fields, expected):
    with pytest.raises(OverlayError, match=expected):
        _admit(cpu, fields)


def test_existing_settings_are_taken_and_each_without_effect_warns_once(cpu):
    sizes = {"prefill": {"dp_size": 1, "tp_size": 4}, "decode": {"dp_size": "2", "tp_size": 2}}
    fields = connector(PULL, "producer", use_ascend_direct="true", tls_config={}, **sizes)
    warnings, config = _admit(cpu, fields | {"kv_connector_module_path": "vllm_ascend.old"})
    named = "kv_connector_module_path", "tls_config", "prefill.tp_size 4", "engine-npu"
    assert [name in warning for name, warning in zip(named, warnings, strict=True)] == [True] * 4
    assert config.kv_connector_module_path is None
