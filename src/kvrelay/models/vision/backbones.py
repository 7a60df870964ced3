"""CLIP, SigLIP and Pixtral, as far as the last layer whose states are used."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kvrelay.errors import SetupError
from kvrelay.models.vision.llava_config import CLIP
from kvrelay.models.vision.parts import Parts

Backbone = Callable[[Tensor], Tensor]  # from `[channel, height, width]` to a row for each patch


def depths(config: Any, layers: int | Sequence[int]) -> tuple[int, ...]:
    """After how many layers states are taken. `layers` index them, from the embeddings' on."""
    every = range(config.num_hidden_layers + 1)
    try:
        return tuple(every[at] for at in ([layers] if isinstance(layers, int) else layers))
    except IndexError as error:
        raise SetupError(f"The vision tower has no layer {layers!r:.60} to select.") from error


def square_backbone(
    parts: Parts, config: Any, prefixes: Sequence[str], taken: tuple[int, ...]
) -> Backbone:
    from transformers.models.clip import modeling_clip as clip
    from transformers.models.siglip import modeling_siglip as siglip

    def load(name: str, build: Callable[[], nn.Module]) -> Any:
        return parts.module(build, [f"{prefix}{name}." for prefix in prefixes])

    layer_class: Any
    if config.model_type == CLIP:
        patches = load("embeddings", lambda: clip.CLIPVisionEmbeddings(config))
        norm = load("pre_layrnorm", lambda: nn.LayerNorm(config.hidden_size, config.layer_norm_eps))
        embed, layer_class = nn.Sequential(patches, norm), clip.CLIPEncoderLayer
    else:
        embed = load("embeddings", lambda: siglip.SiglipVisionEmbeddings(config))
        layer_class = siglip.SiglipEncoderLayer
    names = [f"encoder.layers.{at}" for at in range(config.num_hidden_layers)]
    layers = [load(name, lambda: layer_class(config)) for name in names[: max(taken)]]
    unused = ("post_layernorm", "head", "embeddings.position_ids")
    parts.pass_over(prefixes, *names[max(taken) :], *unused)
    return lambda pixels: _states(embed(pixels[None]), layers, taken)


def pixtral_backbone(
    parts: Parts, config: Any, prefixes: Sequence[str], taken: tuple[int, ...]
) -> Backbone:
    from transformers import PixtralVisionModel

    model = parts.module(lambda: PixtralVisionModel(config), prefixes)

    def states(pixels: Tensor) -> Tensor:
        """The model's own `forward` builds a mask between pictures, of up to 600 MB."""
        plane = model.patch_conv(pixels)
        x = model.ln_pre(plane.flatten(1).T[None].contiguous())
        places = torch.cartesian_prod(*(torch.arange(n, device=x.device) for n in plane.shape[1:]))
        layers = model.transformer.layers[: max(taken)]
        return _states(x, layers, taken, position_embeddings=model.rotary_emb(x, places))

    return states


def _states(x: Tensor, layers: Sequence[Any], taken: tuple[int, ...], **options: Any) -> Tensor:
    kept = {0: x}
    for depth, layer in enumerate(layers, 1):
        x = layer(x, None, **options)
        if depth in taken:
            kept[depth] = x
    return torch.cat([kept[depth][0] for depth in taken], dim=-1)
