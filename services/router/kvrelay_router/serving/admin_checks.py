"""Checks an operator's change of weights or adapters, whichever entrypoint took it."""

from kvrelay_router.core.admin import EVERY_TENANT, AbortOrder
from kvrelay_router.core.cluster import Cluster, ModelCatalog
from kvrelay_router.core.field_checks import check_size, invalid
from kvrelay_router.serving.served_model import ServedModel

MAX_NAME_CHARACTERS = 256
MAX_PATH_CHARACTERS = 4096


async def update_weights(
    cluster: Cluster, path: str, revision: str, version: str, *, abort_all: bool
) -> ModelCatalog:
    _check_text("model_path", path, MAX_PATH_CHARACTERS)
    for field, label in (("revision", revision), ("weight_version", version)):
        if label:
            _check_text(field, label, MAX_NAME_CHARACTERS)
    abort = AbortOrder(EVERY_TENANT, "") if abort_all else None
    await cluster.admin.update_weights(path, revision, version, abort)
    return cluster.catalog()


async def load_adapter(
    cluster: Cluster, model: ServedModel, name: str, path: str, field_prefix: str = ""
) -> ModelCatalog:
    _check_text(f"{field_prefix}name", name, MAX_NAME_CHARACTERS)
    _check_text(f"{field_prefix}path", path, MAX_PATH_CHARACTERS)
    if name in model.aliases:
        raise invalid(f"{field_prefix}name", f"cannot be {name!r}, which stands for the base model")
    await cluster.admin.load_adapter(name, path)
    return cluster.catalog()


async def unload_adapter(cluster: Cluster, name: str, field_prefix: str = "") -> ModelCatalog:
    _check_text(f"{field_prefix}name", name, MAX_NAME_CHARACTERS)
    await cluster.admin.unload_adapter(name)
    return cluster.catalog()


def _check_text(field: str, text: str, max_characters: int) -> None:
    """It goes into log lines, and into the desired state that every worker keeps."""
    check_size(field, text, max_characters, "characters")
    if not (text and text.isprintable()):
        raise invalid(field, "must hold only printable characters, and at least one")
