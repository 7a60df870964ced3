import typer

from kvrelay.cli.engine_launcher import _arguments
from kvrelay.cli.main import app


def test_repeatable_flags_take_lists_and_dictionaries():
    serve = typer.main.get_command(app).commands["serve"]
    options = {name: option for option in serve.params for name in option.opts}
    flags = {"lora_paths": {"sql": "a/b", "law": "/c"}, "api_key": ["x", "y"], "host_cache_gb": 0.5}
    parsed = serve.make_context("serve", list(_arguments(flags, options))).params
    assert list(parsed["lora_paths"]) == ["sql=a/b", "law=/c"]
    assert (list(parsed["api_key"]), parsed["host_cache_gb"]) == (["x", "y"], 0.5)
