import random

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest

from kvrelay_router.serving.metrics import LoopCounter, LoopHistogram

BUCKETS = (0.01, 0.25, 1, 10)


def series(registry):
    lines = generate_latest(registry).decode().splitlines()
    return [line.split()[0] if "_created " in line else line for line in lines]


def test_the_series_are_those_of_prometheus_client_at_every_scrape():
    ours, theirs = CollectorRegistry(), CollectorRegistry()
    counters = LoopCounter("tokens", "Tokens."), Counter("tokens", "Tokens.", registry=theirs)
    histograms = (
        LoopHistogram("gaps", "Gaps.", BUCKETS),
        Histogram("gaps", "Gaps.", buckets=BUCKETS, registry=theirs),
    )
    ours.register(counters[0])
    ours.register(histograms[0])
    draw = random.Random(0)
    for gap in [0, *BUCKETS, 11, *(draw.expovariate(1) for _ in range(50))]:
        assert series(ours) == series(theirs)
        tokens = draw.randrange(4)
        for counter, histogram in zip(counters, histograms, strict=True):
            counter.inc(tokens)
            histogram.observe(gap)
