import argparse
from dataclasses import asdict
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from benchmarks.charts import draw
from benchmarks.compare import Measurement, Spread, compare, measure_in_rounds, servers_by_width
from benchmarks.peers import add_peer_arguments
from benchmarks.servers import Server
from kvrelay.errors import SetupError

SAMPLES = {"kvrelay": [90, 10, 60], "low": [20, 20, 500], "high": [40, 40, 40]}


def test_a_rate_is_set_against_the_peer_with_the_highest_median():
    comparison = compare("batch, tokens/s", SAMPLES)
    assert comparison.servers["kvrelay"] == Spread(median=60, low=10, high=90)
    assert (comparison.best_peer, comparison.ratio) == ("high", 1.5)


def test_a_time_is_set_against_the_peer_with_the_lowest_median():
    comparison = compare("p99 gap, ms", SAMPLES)
    assert (comparison.best_peer, comparison.ratio) == ("low", 1 / 3)


def groups(tmp_path, *files):
    for name in ("server", *files):
        (tmp_path / name).touch()
    parser = argparse.ArgumentParser()
    add_peer_arguments(parser)
    paths = [str(tmp_path / name) for name in files]
    args = parser.parse_args(["--llama-server", str(tmp_path / "server"), "--gguf", *paths])
    args.model, args.serve_flags = "some/model", ""
    return servers_by_width(args)


def test_a_peer_meets_kvrelay_at_its_own_weight_width(tmp_path):
    found = groups(tmp_path, "m-F16.gguf", "m.q8_0.gguf", "seq8_bf16.gguf")
    names = {bits: [server.name for server in servers] for bits, servers in found.items()}
    assert names == {
        16: ["kvrelay", "llama.cpp m-F16", "llama.cpp seq8_bf16"],
        8: ["kvrelay int8", "llama.cpp m.q8_0"],
    }
    assert "int8" in found[8][0].command and "int8" not in found[16][0].command
    with pytest.raises(SetupError, match="4-bit"):
        groups(tmp_path, "m-Q4_K_M.gguf")


def test_the_chart_shows_every_median_and_keeps_names_as_text(tmp_path):
    comparison = compare("batch, tokens/s", {"kvrelay": [61, 62, 63], "<a & $b$>": [41]})
    document = {"model": "m", "machine": "x", "figures": [asdict(comparison)], "int8_figures": []}
    draw(document, tmp_path / "chart.svg")
    texts = set(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())
    assert {"62.0", "41.0", "<a & $b$>"} <= texts
    assert any("1.51x" in text for text in texts)


@pytest.mark.parametrize(("is_quick", "slow_rounds"), [(False, 3), (True, 1)])
def test_servers_take_turns_and_only_a_hopeless_peer_is_left_out(
    monkeypatch, is_quick, slow_rounds
):
    rates, turns = {"kvrelay": 10, "slow": 50, "close": 90, "best": 100}, []

    def measure(server, workloads, seeds):
        turns.append(server.name)
        report = SimpleNamespace(results=[SimpleNamespace(output_tokens_per_s=rates[server.name])])
        return Measurement({workload: [report] * len(seeds) for workload in workloads}, 0)

    monkeypatch.setattr("benchmarks.compare.measure", measure)
    runs = measure_in_rounds([Server(name, []) for name in rates], ["batch"], range(3), is_quick)
    assert turns[:5] == [*rates, "kvrelay"]
    assert [len(each.reports["batch"]) for each in runs.values()] == [3, slow_rounds, 3, 3]
