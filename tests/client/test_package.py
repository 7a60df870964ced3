import inspect
import subprocess
import sys

import pytest

import kvrelay

RELEASED_NAMES = """
    AsyncClient AsyncStream Classification Classifications Client Completion Credentials
    Embeddings Engine Expression Forks InputEmbeds ModelInfo Options Pages PositionLogprobs
    Program ProgramState PromptLogprobs Route Stream TokenLogprob ToolCall Usage Worker
    assistant function gen image select set_default_backend system user video
"""


def modules_after(code):
    script = f"import sys, kvrelay\n{code}\nprint(*sys.modules)"
    listed = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert listed.returncode == 0, listed.stderr
    return set(listed.stdout.decode().split())


def test_the_package_alone_loads_no_client():
    assert not modules_after("") & {"grpc", "asyncio", "kvrelay.client"}


def test_every_public_name_loads_without_the_servers_libraries():
    loaded = modules_after("from kvrelay import *\nClient().close()")
    assert "kvrelay.client.engine" in loaded
    assert not loaded & {"torch", "transformers", "numpy", "fastapi", "typer", "huggingface_hub"}
    assert "PIL" not in loaded


def test_every_released_name_is_still_exported():
    assert [name for name in RELEASED_NAMES.split() if not hasattr(kvrelay, name)] == []


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="Runtime"):
        kvrelay.Runtime  # noqa: B018


def test_both_clients_have_the_same_methods_and_parameters():
    def methods(client):
        return {
            name: inspect.signature(method).parameters
            for name, method in vars(client).items()
            if not name.startswith("_") or name == "__init__"
        }

    assert methods(kvrelay.Client) == methods(kvrelay.AsyncClient)
