"""--require-rdma, against a mock of sysfs: there is no card here."""

import os
from dataclasses import replace

import pytest

from kvrelay.config.settings import TransferSettings
from kvrelay.errors import SetupError
from kvrelay.kv_transfer import rdma
from kvrelay.kv_transfer.rdma import enforce_rdma
from kvrelay_decode.service import DECODE
from kvrelay_prefill.service import PREFILL
from tests.support.in_process import routed, running_worker
from tests.support.tiny_models import random_tokens

REQUIRED = TransferSettings(require_rdma=True)


@pytest.fixture
def add_card(tmp_path, monkeypatch):
    monkeypatch.setattr(rdma, "_DEVICES", tmp_path / "infiniband")
    monkeypatch.setattr(rdma, "_DEVICE_FILES", tmp_path)
    for name in ("UCX_TLS", "UCX_NET_DEVICES"):
        monkeypatch.setenv(name, "all")

    def add(number, state="4: ACTIVE", is_given=True):
        for path, text in (
            (f"infiniband/mlx5_{number}/ports/1/state", state),
            (f"infiniband_verbs/uverbs{number}/ibdev", f"mlx5_{number}"),
            *[(f"uverbs{number}", "")] * is_given,
        ):
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(f"{text}\n")

    return add


def test_without_the_flag_nothing_changes(add_card):
    assert enforce_rdma(TransferSettings()) == TransferSettings()
    assert os.environ["UCX_TLS"] == "all"


def test_each_missing_piece_is_named(add_card, monkeypatch):
    def refusal(settings=REQUIRED):
        with pytest.raises(SetupError) as error:
            enforce_rdma(settings)
        return str(error.value)

    assert "no RDMA device" in refusal()
    add_card(0, "1: DOWN")
    assert "mlx5_0:1 is DOWN" in refusal()
    add_card(1, is_given=False)
    assert "may not open mlx5_1:1" in refusal()
    add_card(2)
    assert "--transport grpc" in refusal(TransferSettings("grpc", require_rdma=True))
    for name, values in (
        ("UCX_TLS", ["tcp,cuda", "ud,sm", "^ib", "^rc,dc,srd"]),
        ("UCX_NET_DEVICES", ["eth0", "mlx5_0:1", "^mlx5_2:1"]),
    ):
        for value in values:
            monkeypatch.setenv(name, value)
            assert f"{name}={value} leaves out" in refusal()


@pytest.mark.parametrize(
    ("given", "left"),
    [
        (("all", "all"), ("^tcp", "mlx5_0:1,mlx5_2:1")),
        (("rc,tcp,cuda", "eth0,mlx5_2:1"), ("rc,cuda", "mlx5_2:1")),
        (("^cma,tcp", "^mlx5_2:1"), ("^cma,tcp", "mlx5_0:1")),
    ],
)
def test_nothing_is_left_to_fall_back_to(add_card, monkeypatch, given, left):
    for number, state in enumerate(["4: ACTIVE", "2: INIT", "4: ACTIVE"]):
        add_card(number, state)
    monkeypatch.setenv("UCX_TLS", given[0])
    monkeypatch.setenv("UCX_NET_DEVICES", given[1])
    assert enforce_rdma(REQUIRED).transport == "nixl"
    assert (os.environ["UCX_TLS"], os.environ["UCX_NET_DEVICES"]) == left


@pytest.mark.parametrize("strict", [PREFILL, DECODE], ids=["holder", "reader"])
async def test_no_page_travels_over_grpc(tiny_model, monkeypatch, caplog, strict):
    def with_the_flag(transport):  # on the worker that has NIXL
        return replace(REQUIRED, transport=transport, require_rdma=transport == "nixl")

    monkeypatch.setattr("tests.support.in_process.TransferSettings", with_the_flag)
    monkeypatch.setattr("kvrelay.worker.assembly.enforce_rdma", lambda settings: settings)
    workers = [
        running_worker(role, tiny_model, "nixl" if role is strict else "grpc")
        for role in (PREFILL, DECODE)
    ]
    async with workers[0] as prefill, workers[1] as decode, routed(prefill, decode) as cluster:
        answer = await cluster.generate(random_tokens(100, seed=0))
    assert (len(answer.tokens), answer.route.transferred_tokens) == (8, 0)
    assert "--require-rdma" in caplog.text
