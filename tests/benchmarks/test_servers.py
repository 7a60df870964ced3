import signal
import sys

import pytest

from benchmarks.servers import Server, running

# Answers SIGTERM by signalling its parent, and serves on.
STUBBORN = """
import http.server, os, signal, sys

class Ready(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()

signal.signal(signal.SIGTERM, lambda *_: os.kill(os.getppid(), signal.SIGUSR1))
http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Ready).serve_forever()
"""


def test_a_server_is_killed_when_the_wait_for_its_end_is_interrupted():
    server = Server("stubborn", [sys.executable, "-c", STUBBORN, "{port}"])
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), running(server) as instance:
            assert instance.process.is_running()
    finally:
        signal.signal(signal.SIGUSR1, before)
    if outlived := instance.process.is_running():
        instance.process.kill()
    assert not outlived
