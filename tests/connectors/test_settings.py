"""Settings as people write them, and as they get them wrong."""

import json
import socket
from types import SimpleNamespace

import psutil
import pytest
from vllm.config import KVTransferConfig

from ascend_overlay.connectors.config import check_connectors, connectors_in
from ascend_overlay.connectors.disagg.settings import read_disagg_settings
from ascend_overlay.connectors.pool.settings import read_store_settings
from ascend_overlay.connectors.transport import mooncake, peers
from ascend_overlay.errors import OverlayError
from tests.support.deployment import HYBRID, POOL, PULL, PUSH, connector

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


def _admit(device, fields, **flags):
    sizes = {f"{kind}_parallel_size": 1 for kind in ("data", "tensor", "pipeline")}
    sizes |= {"data_parallel_size_local": None, "data_parallel_rank": None} | flags
    arguments = SimpleNamespace(kv_transfer_config=KVTransferConfig(**fields), **sizes)
    return list(check_connectors(arguments, device)), arguments.kv_transfer_config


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


@pytest.mark.parametrize(("role", "dp", "tp"), [("producer", 4, 4), ("consumer", 16, 1)])
def test_the_hybrid_connectors_settings_are_taken_with_no_warning(cpu, role, dp, tp):
    sizes = {"prefill": {"dp_size": 4, "tp_size": 4}, "decode": {"dp_size": 16, "tp_size": 1}}
    fields = connector(HYBRID, role, **sizes)
    assert _admit(cpu, fields, data_parallel_size=dp, tensor_parallel_size=tp)[0] == []


def test_existing_settings_are_taken_and_each_without_effect_warns_once(cpu):
    sizes = {"prefill": {"dp_size": 1, "tp_size": 4}, "decode": {"dp_size": "2", "tp_size": 2}}
    fields = connector(PULL, "producer", use_ascend_direct="true", tls_config={}, **sizes)
    warnings, config = _admit(cpu, fields | {"kv_connector_module_path": "vllm_ascend.old"})
    named = "kv_connector_module_path", "tls_config", "prefill.tp_size 4", "engine-npu"
    assert [name in warning for name, warning in zip(named, warnings, strict=True)] == [True] * 4
    assert config.kv_connector_module_path is None


@pytest.fixture
def pool_file(tmp_path, monkeypatch):
    """Yields a function that writes the pool's file, with a master that takes connections."""
    monkeypatch.setenv("MOONCAKE_CONFIG_PATH", str(path := tmp_path / "mooncake.json"))
    with socket.create_server(("127.0.0.1", 0)) as master:
        address = f"127.0.0.1:{master.getsockname()[1]}"
        base = {"master_server_address": address, "global_segment_size": "1MB"}
        yield lambda **fields: path.write_text(json.dumps(base | fields))


def _with_policy(fields, policy):
    """A policy in brackets goes into kv_connector_extra_config."""
    if isinstance(policy, list):
        fields["kv_connector_extra_config"]["kv_load_failure_policy"] = policy[0]
    elif policy:
        fields["kv_load_failure_policy"] = policy
    return fields


@pytest.mark.parametrize(
    ("parent", "child", "expected"),
    [
        (None, None, "fail"),
        ("recompute", None, "recompute"),
        (["recompute"], None, "recompute"),
        (None, "recompute", "recompute"),
        (None, ["recompute"], "recompute"),
        ("recompute", [None], "recompute"),
        ("recompute", "fail", "fail"),
        ("recompute", ["fail"], "fail"),
    ],
    ids=str,
)
def test_the_failure_policy_reaches_a_child(cpu, pool_file, parent, child, expected):
    pool_file()
    children = [_with_policy(connector(PULL, "consumer"), child), connector(POOL, "consumer")]
    fields = _with_policy(connector("MultiConnector", "consumer", connectors=children), parent)
    warnings, config = _admit(cpu, fields)
    assert warnings == []
    for each in config, _admit(cpu, vars(config))[1]:  # a config may be used twice
        assert read_disagg_settings(connectors_in(each)[0]).kv_load_failure_policy == expected


def test_a_childs_setting_on_the_multi_connector_warns(cpu):
    children = [connector(PULL, "consumer")]
    fields = connector("MultiConnector", "consumer", connectors=children, allowed_peers="::1")
    (warning,), _ = _admit(cpu, fields)
    assert "allowed_peers is ignored" in warning


@pytest.mark.parametrize(
    ("host", "netmask", "fields", "warns"),
    [
        ("192.0.2.9", "255.255.255.255", connector(PULL, "consumer"), True),
        ("2001:db8::9", ":".join(["ffff"] * 8), connector(PUSH, "producer"), True),
        ("192.0.2.9", None, connector(PUSH, "consumer"), True),
        ("192.0.2.9", "255.255.255.0", connector(PULL, "consumer"), False),
        ("192.0.2.9", "255.255.255.255", connector(PULL, "producer"), False),  # calls nobody
        ("192.0.2.9", "255.255.255.255", connector(PULL, "both", allowed_peers="::1"), False),
        ("::1", ":".join(["ffff"] * 8), connector(PULL, "consumer"), False),
    ],
)
def test_an_address_without_neighbours_is_said_at_start_up(
    cpu, monkeypatch, request, host, netmask, fields, warns
):
    """Nothing is connected to."""
    card = SimpleNamespace(address=host, netmask=netmask)
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: {"eth0": [card]})
    monkeypatch.setenv("VLLM_HOST_IP", host)
    for cached in peers.own_host, peers.default_peers:
        cached.cache_clear()
        request.addfinalizer(cached.cache_clear)
    warnings, _ = _admit(cpu, fields)
    assert ["Set allowed_peers" in each for each in warnings] == [True] * warns


def test_a_host_name_without_an_address_is_said_at_start_up(cpu, monkeypatch):
    def look_up(name, *args, real=socket.getaddrinfo, **options):
        if name.endswith(".invalid"):
            raise socket.gaierror
        return real(name, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    (warning,), _ = _admit(cpu, connector(PULL, "both", allowed_peers="localhost, gone.invalid"))
    assert "gone.invalid has no address" in warning


@pytest.mark.parametrize("name", [PULL, POOL])
def test_rdma_is_never_silently_something_else(cpu, pool_file, monkeypatch, tmp_path, name):
    def admit(device_name=""):
        pool_file(**(rdma := {"protocol": "rdma", "device_name": device_name}))
        return " ".join(_admit(cpu, connector(name, "both", **rdma if name == PULL else {}))[0])

    monkeypatch.setattr(mooncake, "ADAPTERS", tmp_path / "infiniband", raising=False)
    assert "this host has no RDMA adapter" in admit()
    (tmp_path / "infiniband/mlx5_0").mkdir(parents=True)
    assert admit() == admit("mlx5_1, mlx5_0") == ""
    assert "no RDMA adapter named mlx5_1" in admit("mlx5_1")
    monkeypatch.setenv("MC_FORCE_TCP", "0")
    assert "MC_FORCE_TCP is set" in admit()
    monkeypatch.setattr(mooncake, "has_ascend_transport", lambda: True)
    assert "MC_FORCE_TCP is set" in admit()
    monkeypatch.delenv("MC_FORCE_TCP")
    with pytest.raises(OverlayError, match=r"Ascend transport.*ascend-overlay\[mooncake\]"):
        admit()


def test_a_segment_that_the_host_cannot_fill_is_said_at_start_up(cpu, pool_file):
    """Its pages are taken as the pool fills, so the server would start, and be killed later."""
    pool_file(global_segment_size=2 * psutil.virtual_memory().total)
    (warning,), _ = _admit(cpu, connector(POOL, "both"))
    assert "Lower global_segment_size" in warning


@pytest.mark.parametrize(
    ("flags", "workers"),
    [({}, 8), ({"data_parallel_size_local": 2}, 4), ({"data_parallel_rank": 3}, 2)],
)
def test_that_warning_counts_the_hosts_own_engines(cpu, pool_file, flags, workers):
    pool_file(global_segment_size=psutil.virtual_memory().total)
    sizes = {"data_parallel_size": 4, "tensor_parallel_size": 2}
    (warning,), _ = _admit(cpu, connector(POOL, "both"), **sizes, **flags)
    assert f"each of {workers} workers" in warning
