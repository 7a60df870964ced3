import argparse
from dataclasses import asdict
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from benchmarks.charts import draw
from benchmarks.compare import (
    Measurement,
    Spread,
    compare,
    far_behind,
    measure_group,
    print_table,
    servers_by_width,
)
from benchmarks.peers import add_peer_arguments
from benchmarks.servers import Server

SAMPLES = {"kvrelay": [90, 10, 60], "low": [20, 20, 500], "high": [40, 40, 40]}


def test_a_rate_is_set_against_the_peer_with_the_highest_median():
    comparison = compare("batch, tokens/s", SAMPLES)
    assert comparison.servers["kvrelay"] == Spread(median=60, low=10, high=90)
    assert (comparison.best_peer, comparison.ratio) == ("high", 1.5)


def test_a_time_is_set_against_the_peer_with_the_lowest_median():
    comparison = compare("p99 gap, ms", SAMPLES)
    assert (comparison.best_peer, comparison.ratio) == ("low", 1 / 3)


def groups(tmp_path, *files, flags=""):
    for name in ("server", *files):
        (tmp_path / name).touch()
    parser = argparse.ArgumentParser()
    add_peer_arguments(parser)
    paths = [str(tmp_path / name) for name in files]
    args = parser.parse_args(["--llama-server", str(tmp_path / "server"), "--gguf", *paths])
    args.model, args.serve_flags = "some/model", flags
    return servers_by_width(args)


def test_a_peer_meets_kvrelay_at_its_own_weight_width(tmp_path, capsys):
    found = groups(tmp_path, "m-F16.gguf", "m.q8_0.gguf", "seq8_bf16.gguf")
    names = {bits: [server.name for server in servers] for bits, servers in found.items()}
    assert names == {
        16: ["kvrelay", "llama.cpp m-F16", "llama.cpp seq8_bf16"],
        8: ["kvrelay int8", "llama.cpp m.q8_0"],
    }
    assert "int8" in found[8][0].command and "int8" not in found[16][0].command
    assert not capsys.readouterr().err
    groups(tmp_path, "m-Q4_K_M.gguf")
    assert "4-bit" in capsys.readouterr().err
    groups(tmp_path, "m-F16.gguf", flags="--quantization=int8")
    assert "quantizes" in capsys.readouterr().err


def test_the_chart_shows_every_median_and_keeps_names_as_text(tmp_path):
    comparison = compare("batch, tokens/s", {"kvrelay": [61, 62, 63], "<a & $b$>": [41]})
    document = {"model": "m", "machine": "x", "figures": [asdict(comparison)], "int8_figures": []}
    draw(document | {"serve_flags": "--prefill 0"}, tmp_path / "chart.svg")
    texts = set(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())
    assert {"62.0", "41.0 (one run)", "<a & $b$>", "m on x, kvrelay with --prefill 0"} <= texts
    assert any("1.51x" in text for text in texts)


def test_the_table_says_which_figures_were_not_repeated(capsys):
    print_table([compare("batch, tokens/s", {"kvrelay": [61, 62, 63], "peer": [41]})], "")
    table = capsys.readouterr().out
    assert "62.0 (61.0-63.0)" in table and "41.0 (one run)" in table


def test_only_a_peer_far_behind_another_is_not_repeated():
    report = SimpleNamespace(results=[SimpleNamespace(output_tokens_per_s=100)])
    is_far_behind = far_behind({"best": Measurement({"batch": [report]}, 0)})
    assert is_far_behind({"batch, tokens/s": 50})
    assert not is_far_behind({"batch, tokens/s": 90})
    assert not is_far_behind({"single, tokens/s": 1})


@pytest.mark.parametrize(("interleave", "first_turns"), [(True, "kslk"), (False, "kkks")])
def test_servers_take_turns_and_kvrelay_is_never_left_out(monkeypatch, interleave, first_turns):
    rates, turns = {"k": 10, "s": 100, "l": 50}, []

    def take_turn(server, instance, workload, seed):
        turns.append(server.name)
        result = SimpleNamespace(output_tokens_per_s=rates[server.name])
        return SimpleNamespace(results=[result]), 0

    monkeypatch.setattr("benchmarks.compare._started", lambda server, stack: None)
    monkeypatch.setattr("benchmarks.compare._take_turn", take_turn)
    servers = [Server(name, [], is_ours=name == "k") for name in rates]
    args = SimpleNamespace(interleave=interleave, quick=True)
    runs = measure_group(servers, ["batch"], range(3), args)
    assert "".join(turns[:4]) == first_turns
    assert [len(each.reports["batch"]) for each in runs.values()] == [3, 3, 1]
