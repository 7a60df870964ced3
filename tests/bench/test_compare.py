from benchmarks.compare import Spread, compare

SAMPLES = {"kvrelay": [90, 10, 60], "low": [20, 20, 500], "high": [40, 40, 40]}


def test_a_rate_is_set_against_the_peer_with_the_highest_median():
    comparison = compare("batch, tokens/s", SAMPLES)
    assert comparison.servers["kvrelay"] == Spread(median=60, low=10, high=90)
    assert (comparison.best_peer, comparison.ratio) == ("high", 1.5)


def test_a_time_is_set_against_the_peer_with_the_lowest_median():
    comparison = compare("p99 gap, ms", SAMPLES)
    assert (comparison.best_peer, comparison.ratio) == ("low", 1 / 3)
