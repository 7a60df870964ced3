import signal
from signal import SIGHUP, SIGINT, SIGTERM

import pytest

from kvrelay.process.signals import StopRequest, handled_signals


@pytest.fixture(autouse=True)
def default_handlers():
    handlers = {number: signal.getsignal(number) for number in (*handled_signals(), SIGHUP)}
    signal.signal(SIGHUP, signal.SIG_DFL)
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.mark.parametrize(
    ("signals", "urgent"),
    [
        ([SIGTERM], False),
        ([SIGHUP], False),
        ([SIGTERM, SIGHUP], False),  # systemd's SendSIGHUP
        ([SIGHUP, SIGHUP, SIGTERM], False),  # a closed terminal, and its shell
        ([SIGINT], True),
        ([SIGTERM, SIGTERM], True),
        ([SIGINT, SIGTERM], True),
    ],
)
def test_only_sigint_or_a_second_sigterm_leaves_no_time_to_drain(signals, urgent):
    stop = StopRequest.listening()
    assert not stop.is_made
    for number in signals:
        signal.raise_signal(number)
    assert (stop.is_made, stop.is_urgent) == (True, urgent)


def test_sighup_stays_ignored_under_nohup():
    signal.signal(SIGHUP, signal.SIG_IGN)
    stop = StopRequest.listening()
    signal.raise_signal(SIGHUP)
    assert not stop.is_made
