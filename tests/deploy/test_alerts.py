"""promtool runs the alert rules over made-up fleets, in which one thing at a time is wrong."""

import re
from pathlib import Path

import pytest
import yaml

from tests.deploy.chart import keda_queries, render
from tests.deploy.promtool import expect, promtool

RULES = Path(__file__).parents[2] / "deploy/helm/kvrelay/files/alerts.yaml"
ALERTS = {
    rule["alert"].removeprefix("Kvrelay"): rule
    for group in yaml.safe_load(RULES.read_text())["groups"]
    for rule in group["rules"]
}
MINUTES = 45
P, D = 'worker="p",role="prefill"', 'worker="d",role="decode"'


def level(value):
    return f"{value}+0x{MINUTES}"


def per_second(value):
    return f"0+{value * 60:g}x{MINUTES}"


def life(number):
    return f'worker_info{{worker="d{number}",role="decode",address="d:1",transport="nixl"}}'


# What each of two routers exports. Were a worker counted twice, several of these would fire.
HEALTHY = {
    "ready{}": level(1),
    'requests_total{outcome="stop"}': per_second(10),
    'requests_total{outcome="invalid"}': per_second(10),
    'requests_total{outcome="cancelled"}': per_second(10),
    'requests_total{outcome="deadline"}': per_second(2),
    'requests_total{outcome="error"}': per_second(1),
    'requests_total{outcome="overloaded"}': per_second(0.2),
    "request_duration_seconds_count{}": per_second(10),
    'time_to_first_token_seconds_bucket{le="10"}': per_second(9.6),
    'time_to_first_token_seconds_bucket{le="20"}': per_second(10),
    'time_to_first_token_seconds_bucket{le="+Inf"}': per_second(10),
    'inter_token_latency_seconds_bucket{le="0.5"}': per_second(96),
    'inter_token_latency_seconds_bucket{le="1"}': per_second(100),
    'inter_token_latency_seconds_bucket{le="+Inf"}': per_second(100),
    "process_cpu_seconds_total{}": per_second(0.7),
    'workers{role="decode",state="ready"}': level(1),
    'workers{role="decode",state="draining"}': level(1),
    'workers{role="decode",state="down"}': f"1+0x30 0+0x{MINUTES}",  # a slow start
    f"busy_seconds_total{{{P}}}": per_second(0.8),
    f"busy_seconds_total{{{D}}}": per_second(1),
    f'sequences{{{D},state="waiting"}}': level(0.8),
    f"retractions_total{{{D}}}": per_second(1.5),
    f"transfer_failures_total{{{D}}}": f"0 0 1+0x{MINUTES}",
    f'transfer_bytes_total{{{D},transport="nixl"}}': per_second(1000),
    f'transfer_bytes_total{{{D},transport="grpc"}}': level(0),
    f'pages{{{D},state="quarantined"}}': f"0 8+0x5 0+0x{MINUTES}",
    f"worker_weights_mismatch{{{D}}}": f"0 1+0x2 0+0x{MINUTES}",  # until the update's call
    life(1): "1 1 stale",
    life(2): "_x2 1 1 stale",
    life(3): f"_x4 1+0x{MINUTES}",
}
# Workers scraped at their own ports, under another job. No rule may look at these.
DIRECT = {
    "process_cpu_seconds_total{}": per_second(4),
    "transfer_failures_total{}": per_second(1),
    'pages{state="quarantined"}': level(8),
}
FULL_DECODE = {f'sequences{{{D},state="waiting"}}': level(5)}
OVER_GRPC = {f'transfer_bytes_total{{{D},transport="grpc"}}': per_second(1000)}

FAULTS = {
    "NotServing": {"ready{}": level(0)},
    "RoutersUnreachable": dict.fromkeys(HEALTHY, "_") | {"ready{}": "1 1 stale"},
    "RequestsFailing": {'requests_total{outcome="unavailable"}': per_second(1)},
    "Overloaded": {'requests_total{outcome="overloaded"}': per_second(0.5)},
    "SlowFirstToken": {'time_to_first_token_seconds_bucket{le="10"}': per_second(9)},
    "SlowStreams": {'inter_token_latency_seconds_bucket{le="0.5"}': per_second(90)},
    # Decode fills too, and more of it would not help.
    "PrefillSaturated": {f"busy_seconds_total{{{P}}}": per_second(0.95)} | FULL_DECODE,
    "DecodeSaturated": FULL_DECODE,
    "Retracting": {f"retractions_total{{{D}}}": per_second(2.5)},
    "RouterSaturated": {"process_cpu_seconds_total{}": per_second(0.9)},
    "WorkersNotReady": {'workers{role="decode",state="starting"}': level(1)},
    "WorkerRestarting": {life(3): "_x4 1 1 stale", life(4): f"_x6 1+0x{MINUTES}"},
    "WeightsMismatch": {f"worker_weights_mismatch{{{D}}}": level(1)},
    "TransfersFailing": {f"transfer_failures_total{{{D}}}": per_second(0.05)},
    "TransfersOverGrpc": OVER_GRPC,
    "PagesQuarantined": {f'pages{{{D},state="quarantined"}}': level(8)},
}
NO_FAULTS = {
    "healthy": {},
    "idle": {name: level(0) for name, values in HEALTHY.items() if values.startswith("0+")},
    "grpc by choice": OVER_GRPC | dict.fromkeys(map(life, (1, 2, 3)), "_"),
}


def exported(job, instance, series):
    target = f'{{namespace="llm",job="{job}",instance="{instance}",'
    return [
        {"series": "kvrelay_" + name.replace("{", target), "values": values}
        for name, values in series.items()
    ]


def check(tmp_path, changes, firing, rules=RULES, job="ill"):
    series = exported("well-workers", "w", DIRECT)
    for router in ("a", "b"):
        series += exported("well", router, HEALTHY) + exported("ill", router, HEALTHY | changes)
    query = 'count by (alertname, job) (max_over_time(ALERTS{alertstate="firing"}[1h]))'
    found = {f'{{alertname="Kvrelay{name}",job="{job}"}}': count for name, count in firing.items()}
    expect(tmp_path, series, [(query, "1m", {}), (query, "40m", found)], rules)


def rules_of_release(folder, name, **values):
    monitoring = {"alerts": {"enabled": True}, "serviceMonitor": {"enabled": True}}
    objects = render({"fullnameOverride": name, "monitoring": monitoring, **values})
    path = folder / f"{name}.yaml"
    path.write_text(yaml.safe_dump(objects["PrometheusRule", name]["spec"]))
    return path


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rules")
    return {name: rules_of_release(folder, name) for name in ("ill", "well")}


def test_the_rules_are_valid_and_name_only_labels_that_they_keep():
    promtool("check", "rules", RULES)
    for rule in ALERTS.values():
        for label in re.findall(r"\$labels\.(\w+)", rule["annotations"]["summary"]):
            assert label in re.search(r"(?:by|on) \((.*?)\)", rule["expr"])[1]


@pytest.mark.parametrize("alert", ALERTS)
def test_a_fault_fires_its_own_alert_once_and_no_other(tmp_path, alert, releases):
    for rules in (RULES, releases["ill"]):
        check(tmp_path, FAULTS[alert], {alert: 2 if alert == "RouterSaturated" else 1}, rules)
    check(tmp_path, FAULTS[alert], {}, releases["well"])


def test_a_release_that_was_never_scraped_is_reported(tmp_path):
    check(tmp_path, {}, {"RoutersUnreachable": 1}, rules_of_release(tmp_path, "new"), job="new")


def test_workers_get_the_time_to_start_that_the_release_gives_them(tmp_path):
    rules = rules_of_release(tmp_path, "ill", decode={"startupSeconds": 3600})
    check(tmp_path, FAULTS["WorkersNotReady"], {}, rules)


def test_keda_counts_each_worker_of_its_own_release_once(tmp_path):
    loads = {f"queued_prompt_tokens{{{P}}}": level(900), f"kv_usage_ratio{{{P}}}": level(1)}
    for worker in (D, 'worker="e",role="decode"'):
        loads |= {
            f"queued_prompt_tokens{{{worker}}}": level(50),
            f"kv_usage_ratio{{{worker}}}": level(0.125),
            f'sequences{{{worker},state="running"}}': level(256),
            f'sequences{{{worker},state="waiting"}}': level(64),
            f'sequences_limit{{{worker},state="running"}}': level(256),
            f'sequences_limit{{{worker},state="waiting"}}': level(1024),
        }
    series = exported("kv", "a", loads) + exported("kv", "b", loads)
    series += exported("other", "c", {'kv_usage_ratio{worker="f",role="decode"}': level(1)})
    totals = zip(keda_queries("kv"), (900, 0.25, 2.5), strict=True)
    expect(tmp_path, series, [(query, "5m", {"{}": total}) for query, total in totals])


@pytest.mark.parametrize("fleet", NO_FAULTS)
def test_nothing_fires_for(tmp_path, fleet):
    check(tmp_path, NO_FAULTS[fleet], {})
