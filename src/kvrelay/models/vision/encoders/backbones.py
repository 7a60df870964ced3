"""CLIP, SigLIP and Pixtral up to the last layer whose features are used, and their projector."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kvrelay.errors import SetupError
from kvrelay.models.vision.common import ProjectorSpec
from kvrelay.models.vision.encoders.loader import EncoderLoader
from kvrelay.models.vision.llava_tiling import CLIP

Backbone = Callable[[Tensor], Tensor]  # from `[channel, height, width]` to a row for each patch


def square_backbone(
    loader: EncoderLoader, config: Any, prefixes: Sequence[str], depths: tuple[int, ...]
) -> Backbone:
    from transformers.models.clip import modeling_clip as clip
    from transformers.models.siglip import modeling_siglip as siglip

    def load(name: str, build: Callable[[], nn.Module]) -> Any:
        return loader.module(build, [f"{prefix}{name}." for prefix in prefixes])

    layer_class: Any
    if config.model_type == CLIP:
        patches = load("embeddings", lambda: clip.CLIPVisionEmbeddings(config))
        norm = load("pre_layrnorm", lambda: nn.LayerNorm(config.hidden_size, config.layer_norm_eps))
        embed, layer_class = nn.Sequential(patches, norm), clip.CLIPEncoderLayer
    else:
        embed = load("embeddings", lambda: siglip.SiglipVisionEmbeddings(config))
        layer_class = siglip.SiglipEncoderLayer
    names = [f"encoder.layers.{at}" for at in range(config.num_hidden_layers)]
    layers = [load(name, lambda: layer_class(config)) for name in names[: max(depths)]]
    unused = ("post_layernorm", "head", "embeddings.position_ids")
    loader.skip(prefixes, *names[max(depths) :], *unused)
    return lambda pixels: _states(embed(pixels[None]), layers, depths)


def pixtral_backbone(
    loader: EncoderLoader, config: Any, prefixes: Sequence[str], depths: tuple[int, ...]
) -> Backbone:
    from transformers import PixtralVisionModel

    model = loader.module(lambda: PixtralVisionModel(config), prefixes)

    def states(pixels: Tensor) -> Tensor:
        """The model's own `forward` builds a mask between images, of up to 600 MB."""
        plane = model.patch_conv(pixels)
        x = model.ln_pre(plane.flatten(1).T[None].contiguous())
        places = torch.cartesian_prod(*(torch.arange(n, device=x.device) for n in plane.shape[1:]))
        layers = model.transformer.layers[: max(depths)]
        return _states(x, layers, depths, position_embeddings=model.rotary_emb(x, places))

    return states


def load_projector(
    loader: EncoderLoader, spec: ProjectorSpec, prefixes: Sequence[str], inputs: int
) -> nn.Module:
    from transformers.activations import ACT2FN

    if spec.activation not in ACT2FN:
        raise SetupError(
            f"projector_hidden_act in config.json is unknown: {spec.activation!r:.60}."
        )
    modules = []
    for name in spec.linears:
        build = partial(nn.Linear, inputs, spec.outputs, spec.has_bias)
        modules += [loader.module(build, [p + name for p in prefixes]), ACT2FN[spec.activation]]
        inputs = spec.outputs
    return nn.Sequential(*modules[:-1])


def _states(x: Tensor, layers: Sequence[Any], depths: tuple[int, ...], **options: Any) -> Tensor:
    kept = {0: x}
    for depth, layer in enumerate(layers, 1):
        x = layer(x, None, **options)
        if depth in depths:
            kept[depth] = x
    return torch.cat([kept[depth][0] for depth in depths], dim=-1)
