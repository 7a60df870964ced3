"""Llama 3.2 Vision: some of Llama's layers attend to the tower's rows, and not to the text."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch import Tensor, nn

from kvrelay.errors import InvalidRequest, SetupError
from kvrelay.models.attention import SelfAttentionSpec
from kvrelay.models.config_fields import ConfigFields
from kvrelay.models.cross_layer import CrossAttentionSpec
from kvrelay.models.families.common import common
from kvrelay.models.families.nested import nested
from kvrelay.models.spec import DecoderSpec
from kvrelay.models.vision.configs import frozen, thawed, whole_config
from kvrelay.models.vision.inputs import shaped
from kvrelay.models.vision.parts import Parts
from kvrelay.models.vision.tower import Encoder

_VISION = ("vision_model.", "model.vision_model.")
_PROJECTOR = ("multi_modal_projector.", "model.multi_modal_projector.")
_INPUT_ONLY_TOKENS = 8  # `<|image|>` is the first


@dataclass(frozen=True)
class MllamaTower:
    vision: str
    hidden_size: int
    prefixes = _VISION + _PROJECTOR

    def load(self, parts: Parts) -> Encoder:
        from transformers.models.mllama import configuration_mllama as configs
        from transformers.models.mllama import modeling_mllama as modeling

        config = thawed(self.vision, configs.MllamaVisionConfig)
        model = parts.module(lambda: modeling.MllamaVisionModel(config), _VISION)
        sizes = config.vision_output_dim, self.hidden_size
        projector = parts.module(lambda: nn.Linear(*sizes), _PROJECTOR)
        tiles, side = config.max_num_tiles, config.image_size

        def encode(tensors: Mapping[str, Tensor]) -> Tensor:
            """Tiles attend to each other. Those that only pad the picture give rows too."""
            pixels = shaped(tensors, "pixel_values", tiles, config.num_channels, side, side)
            shape = shaped(tensors, "aspect_ratio_ids", 1, floats=False).long()
            is_real = shaped(tensors, "aspect_ratio_mask", tiles, floats=False)
            if not 0 <= shape.item() <= config.max_aspect_ratio_id:
                raise InvalidRequest(f"aspect_ratio_ids go up to {config.max_aspect_ratio_id}.")
            states = model(pixels[None, None], shape[None], is_real[None, None]).last_hidden_state
            rows: Tensor = projector(states.flatten(0, 3))
            return rows

        return encode


def _language(config: ConfigFields) -> DecoderSpec:
    spec = common(config, context_length=131072)
    cross = config.of_type("cross_attention_layers", [])
    if not cross or any(layer not in range(spec.layers) for layer in cross):
        raise SetupError(f"cross_attention_layers in config.json must be below {spec.layers}.")
    return replace(
        spec,
        attentions=tuple(
            CrossAttentionSpec() if layer in cross else SelfAttentionSpec()
            for layer in range(spec.layers)
        ),
        cross_layers=tuple(sorted(set(cross))),
        input_vocab_size=spec.vocab_size + _INPUT_ONLY_TOKENS,
    )


def mllama(config: ConfigFields) -> DecoderSpec:
    whole = whole_config(config, "mllama")
    tower = MllamaTower(frozen(whole.vision_config), whole.text_config.hidden_size)
    return replace(nested(whole, tower, family=_language), tied_embeddings=False)


FAMILIES = {"MllamaForConditionalGeneration": mllama}
