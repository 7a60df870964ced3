"""What the router tells any caller about the model and itself."""

from importlib.metadata import version
from typing import Any

from kvrelay_router.cluster import Cluster
from kvrelay_router.request import longest_sequence
from kvrelay_router.served_model import ServedModel

VERSION = version("kvrelay")


def describe_model(model: ServedModel, cluster: Cluster) -> dict[str, Any]:
    """Keyed by the fields of `GetModelInfoResponse`."""
    limits, catalogue = cluster.limits(), cluster.catalogue()
    kinds = model.media.placeholders if model.media else {}
    return {
        "served_model_name": model.name,
        "model_path": catalogue.weights_path or model.path,
        "tokenizer_path": model.tokenizer_path,
        "vocab_size": limits.vocab_size,
        "context_length": limits.context_length,
        "max_total_tokens": limits.pool_tokens,
        "eos_token_ids": sorted(model.eos_ids),
        "has_chat_template": bool(model.tokenizer and model.tokenizer.has_chat_template),
        "is_generation": limits.generates,
        "weight_version": catalogue.weight_version,
        "hidden_size": limits.hidden_size,
        "labels": [model.label_of(output) for output in range(limits.labels)],
        "adapters": dict(catalogue.adapters),
        "has_image_understanding": "image" in kinds,
        "has_video_understanding": "video" in kinds,
    }


def describe_server(model: ServedModel, cluster: Cluster) -> dict[str, Any]:
    """Flat, as SGLang's is, with its names for the limits."""
    limits = cluster.limits()
    return {
        **model.flags,
        **describe_model(model, cluster),
        "version": VERSION,
        "max_total_num_tokens": limits.pool_tokens,
        "max_req_input_len": longest_sequence(limits) - limits.generates,
    }
