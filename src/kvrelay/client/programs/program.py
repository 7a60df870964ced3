"""`@function`, and running what it makes."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Concatenate, Generic, ParamSpec, Unpack

from kvrelay.client.batches import DEFAULT_CONCURRENCY, run_in_threads
from kvrelay.client.blocking import Client
from kvrelay.client.options import Options, merge_options
from kvrelay.client.programs.state import ProgramState
from kvrelay.errors import SetupError

Arguments = ParamSpec("Arguments")

_default_backend: Client | None = None


def set_default_backend(backend: Client | None) -> None:
    """The `Client` or `Engine` for runs that name none."""
    global _default_backend
    _default_backend = backend


class Program(Generic[Arguments]):
    def __init__(self, body: Callable[Concatenate[ProgramState, Arguments], Any]) -> None:
        functools.update_wrapper(self, body)
        self._body = body
        self._option_names = Options.__optional_keys__ - inspect.signature(body).parameters.keys()

    def __call__(self, s: ProgramState, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Any:
        """Runs the body as a part of another program."""
        return self._body(s, *args, **kwargs)

    def run(self, *args: Any, backend: Client | None = None, **kwargs: Any) -> ProgramState:
        """Keywords that name an option, and no parameter of the body, apply to every `gen`."""
        return self._run(backend, {}, args, kwargs)

    def run_batch(
        self,
        batch_kwargs: Sequence[Mapping[str, Any]],
        *,
        backend: Client | None = None,
        num_threads: int = DEFAULT_CONCURRENCY,
        **options: Unpack[Options],
    ) -> list[ProgramState]:
        """A run for each set of keywords, in order. Failures are raised as by `generate_batch`."""
        return run_in_threads(
            lambda kwargs: self._run(backend, options, (), kwargs), batch_kwargs, num_threads, "Run"
        )

    def _run(
        self, backend: Client | None, shared: Options, args: Any, kwargs: Mapping[str, Any]
    ) -> ProgramState:
        client = backend or _default_backend
        if client is None:
            raise SetupError("No backend: pass backend=Client(...), or call set_default_backend.")
        options = {name: kwargs[name] for name in self._option_names & kwargs.keys()}
        arguments = {name: value for name, value in kwargs.items() if name not in options}
        state = ProgramState(client, merge_options(shared, options))
        state.ret_value = self._body(state, *args, **arguments)
        state.sync()
        return state


def function(body: Callable[Concatenate[ProgramState, Arguments], Any]) -> Program[Arguments]:
    """Makes a program of a function whose first parameter is its state."""
    return Program(body)
