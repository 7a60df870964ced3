"""How an embedding model pools its hidden states, from its sentence-transformers files."""

from pathlib import Path

from kvrelay.config.hf_config import read_json
from kvrelay.config.model_spec import DecoderSpec
from kvrelay.errors import SetupError

POOLINGS = ("lasttoken", "mean")
_OLDER_NAMES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}
_SWITCH = "pooling_mode_"


def read_pooling(folder: Path) -> str:
    """What the folder's sentence-transformers modules do after the decoder, joined by `+`."""
    if not (folder / "modules.json").exists():
        return "lasttoken"
    stages = []
    for module in read_json(folder / "modules.json", list):
        fields = module if isinstance(module, dict) else {}
        kind = str(fields.get("type")).rpartition(".")[2]
        if kind == "Pooling":
            stages += _modes(folder / str(fields.get("path")) / "config.json")
        elif kind not in ("Transformer", "Normalize"):  # the router normalizes every embedding
            stages.append(kind)
    return "+".join(stages) or "lasttoken"


def check_has_output(spec: DecoderSpec) -> None:
    if not (spec.generates or spec.score or spec.pooling in POOLINGS):
        raise SetupError(unsupported_pooling(spec.pooling))


def unsupported_pooling(pooling: str) -> str:
    return f"The model's modules.json asks for {pooling!r:.100}: only lasttoken or mean can pool."


def _modes(file: Path) -> list[str]:
    if not file.exists():
        return ["missing config.json"]
    config = read_json(file)
    if named := config.get("pooling_mode"):
        return list(map(str, named if isinstance(named, list) else [named]))
    chosen = [
        key.removeprefix(_SWITCH) for key in config if key.startswith(_SWITCH) and config[key]
    ]
    return [_OLDER_NAMES.get(name, name) for name in chosen]
