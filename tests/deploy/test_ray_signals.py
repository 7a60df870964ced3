"""`kvrelay serve --ray local` as a systemd unit, where Ray's own processes are signalled too."""

import json
import os
import signal
import tempfile

import psutil
import pytest

from tests.deploy.isolation import require_isolation
from tests.support.processes import is_alive, serving, wait_for
from tests.support.stopping import (
    SHORT,
    assert_stopped_cleanly,
    family_of,
    half_sent,
    is_refusing,
    post,
    signal_all,
)


@pytest.mark.timeout(600)
def test_sigterm_replaces_one_worker_but_drains_all_processes(made_up_model, tmp_path):
    require_isolation()
    flags = ("--model", made_up_model, "--load-format", "dummy", "--max-total-tokens", 4096)
    flags += ("--prefill", 0, "--transport", "grpc", "--ray", "local", "--drain-timeout", 200)
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as scratch,
        serving(tmp_path, *flags, env=os.environ | {"TMPDIR": scratch}) as served,
    ):
        worker = psutil.Process(served.worker("decode")["pid"])
        worker.terminate()
        wait_for(lambda: not is_alive(worker))
        before = post(served, "/generate", SHORT)
        assert "A decode process ended (exit status 0)" in served.log_path.read_text()
        served.log_path.write_text("")

        everyone = family_of(served.process)
        with half_sent(served, "/generate", SHORT) as send:
            signal_all(everyone, signal.SIGTERM)
            wait_for(lambda: is_refusing(served))
            after = json.load(send())
        assert after["text"] == before["text"]
        assert after["meta_info"]["decode_worker"] == before["meta_info"]["decode_worker"]
        assert_stopped_cleanly(served, everyone)
        assert os.listdir(scratch) == []
