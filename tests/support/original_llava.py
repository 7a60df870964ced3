"""Writes a LLaVA of transformers' out in the original layout."""

from safetensors.torch import save_file

from tests.support.vision_models import TWIN, save_json, save_tokenizer


def save_original(folder, save_twin, architecture, holds_encoder=True, **fields):
    """The twin's weights as LLaVA's own code saves them, with the tower's folder inside."""
    model = save_twin(folder / TWIN)
    save_tokenizer(folder, [])
    (folder / "chat_template.jinja").write_text(  # it knows nothing of parts
        "{% for each in messages %}{{ each.role + ': ' + each.content }}</s>{% endfor %}assistant:"
    )
    text, vision = (
        each.to_dict() for each in (model.config.text_config, model.config.vision_config)
    )
    is_clip = vision["model_type"] == "clip_vision_model"
    names = {
        "model.language_model.": "model.",
        "model.multi_modal_projector.linear_1.": "model.mm_projector.0.",
        "model.multi_modal_projector.linear_2.": "model.mm_projector.2.",
        "model.vision_tower.": "vision_model.",
    }
    tensors = {}
    for name, tensor in model.state_dict().items():
        for theirs, ours in names.items():
            name = name.replace(theirs, ours)
        tensors[name] = tensor
    encoder = {
        name: tensors.pop(name) for name in list(tensors) if name.startswith("vision_model.")
    }
    (folder / "tower").mkdir()
    if holds_encoder:
        tensors |= {f"model.vision_tower.vision_tower.{name}": x for name, x in encoder.items()}
    else:
        encoder["logit_scale"] = tensors["model.norm.weight"][0].clone()  # of the text half
        save_file(encoder, folder / "tower/model.safetensors")
    save_file(tensors, folder / "model.safetensors")
    vision["num_hidden_layers"] += not is_clip  # its code drops SigLIP's last layer
    save_json(
        folder / "tower",
        config={"model_type": "clip" if is_clip else "siglip", "vision_config": vision},
        preprocessor_config=(
            {"feature_extractor_type": "CLIPFeatureExtractor", "size": 32, "crop_size": 32}
            if is_clip
            else {
                "image_processor_type": "SiglipImageProcessor",
                "size": {"height": 32, "width": 32},
            }
        ),
    )
    fields |= {"architectures": [architecture], "mm_vision_tower": "tower"}
    fields |= {"mm_projector_type": "mlp2x_gelu", "mm_vision_select_layer": -2}
    save_json(folder, config=text | {"model_type": "llava", "use_mm_proj": True} | fields)
    return folder
