"""The program that runs llguidance for a worker.

The first process indexes the vocabulary. A fork of it compiles one grammar, and a fork of that
follows one answer. Each serves one socket, and exits when the worker closes it.
"""

import gc
import os
import resource
import signal
import socket
import sys
import threading
import time
import warnings
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from kvrelay.errors import InvalidRequest
from kvrelay.sampling.grammar import messages
from kvrelay.sampling.grammar.matcher import Matcher
from kvrelay.sampling.grammar.vocabulary import GrammarVocabulary

_NICENESS = 4  # below the steps, but above a prefill worker on the same cores: streams await masks
# llguidance recurses along a chain of rules, by some KB for each few characters. Only the part
# that is used takes memory.
_STACK_BYTES = 1 << 30
_ORPHAN_CPU_SECONDS = 120  # for one request; a worker that is alive ends it long before


class GrammarServer:
    _vocabulary: GrammarVocabulary
    _matcher: Matcher

    def __init__(self, worker: socket.socket) -> None:
        self._worker = worker

    def run(self) -> None:
        self._reply(os.getpid())
        while True:
            header, sockets, _, _ = socket.recv_fds(self._worker, messages.LENGTH.size, 1)
            if not header:
                return
            (length,) = messages.LENGTH.unpack(header)
            request = messages.decode_request(self._read(length))
            if isinstance(request, messages.Fork):
                self._fork(socket.socket(fileno=sockets[0]))
                continue
            signal.setitimer(signal.ITIMER_PROF, _ORPHAN_CPU_SECONDS)
            try:
                self._reply(self._handle(request))
            except InvalidRequest as error:
                self._reply(None, error)

    def _handle(self, request: messages.Request) -> messages.NextTokens | None:
        match request:
            case messages.Advance(tokens):
                self._matcher.accept(tokens)
                return self._matcher.next_tokens()
            case messages.Preview(tokens):
                return self._matcher.preview(tokens)
            case messages.Replay(tokens):
                self._matcher.accept(tokens)
            case messages.Begin(stop_token_ids):
                self._matcher.begin(stop_token_ids)
            case messages.Compile(grammar):
                self._matcher = Matcher(self._vocabulary, grammar)
            case messages.LoadVocabulary(folder, vocab_size):
                self._vocabulary = GrammarVocabulary(folder, vocab_size)
                gc.freeze()  # or a fork's first collection would copy every page
        return None

    def _fork(self, worker: socket.socket) -> None:
        """The new process carries on with this loop, on the new socket."""
        try:
            is_child = not os.fork()
        except OSError:  # the worker sees the socket close
            is_child = False
        if not is_child:
            worker.close()
            return
        self._worker.close()
        self._worker = worker
        self._reply(os.getpid())

    def _read(self, length: int) -> bytes:
        data = b""
        while len(data) < length:
            if not (more := self._worker.recv(length - len(data))):
                raise ConnectionError("the worker has gone")
            data += more
        return data

    def _reply(
        self, result: messages.NextTokens | int | None, error: InvalidRequest | None = None
    ) -> None:
        resident_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        reply = messages.GrammarReply(result, error, time.process_time(), resident_bytes)
        self._worker.sendall(messages.encode_reply(reply))


def _serve(worker: socket.socket) -> NoReturn:
    try:
        with suppress(ConnectionError):
            GrammarServer(worker).run()
    except BaseException:  # Rust's panics are no `Exception`
        sys.excepthook(*sys.exc_info())
    if os.getpid() == os.getpgrp():  # the first process takes the busy and the stopped with it
        os.killpg(0, signal.SIGKILL)
    os._exit(0)


def main() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that nobody has to wait for the forks
    os.nice(_NICENESS)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):  # if memory runs out, the kernel takes these before a worker
        Path("/proc/self/oom_score_adj").write_text("1000")
    # Only a new thread can be given a stack. Forking from it is safe, since this one only waits.
    warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
    threading.stack_size(_STACK_BYTES)
    thread = threading.Thread(target=_serve, args=[socket.socket(fileno=int(sys.argv[1]))])
    thread.start()
    thread.join()


if __name__ == "__main__":
    main()
