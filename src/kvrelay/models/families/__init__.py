"""From a config.json to a spec: one function for each family. Defaults are transformers'."""

import json
from dataclasses import replace
from typing import Any

from kvrelay.models.config_fields import ConfigFields
from kvrelay.models.families import (
    baichuan,
    chatglm,
    cohere,
    dbrx,
    deepseek,
    gemma,
    glm_image,
    gpt2,
    grok,
    llama,
    llava,
    minicpm,
    mixtures,
    mllama,
    qwen,
    qwen_vl,
    smolvlm,
    stablelm,
)
from kvrelay.models.families.common import Family
from kvrelay.models.families.leftovers import check_leftovers
from kvrelay.models.hosted.spec import hosted_spec
from kvrelay.models.spec import DecoderSpec

# By the class that `architectures` in config.json names.
FAMILIES: dict[str, Family] = {
    **llama.FAMILIES,
    **qwen.FAMILIES,
    **gemma.FAMILIES,
    **cohere.FAMILIES,
    **stablelm.FAMILIES,
    **gpt2.FAMILIES,
    **chatglm.FAMILIES,
    **baichuan.FAMILIES,
    **minicpm.FAMILIES,
    **mixtures.FAMILIES,
    **deepseek.FAMILIES,
    **dbrx.FAMILIES,
    **grok.FAMILIES,
    **smolvlm.FAMILIES,
    **llava.FAMILIES,
    **qwen_vl.FAMILIES,
    **mllama.FAMILIES,
    **glm_image.FAMILIES,
}


def decoder_spec(values: dict[str, Any]) -> DecoderSpec:
    config = ConfigFields(values)
    architecture = str(next(iter(config.of_type("architectures", [])), "(none in config.json)"))
    if architecture in FAMILIES:
        spec = FAMILIES[architecture](config)
        config.skip("quantization_config", "compression_config")  # the same for every family
        check_leftovers(config, architecture)
    else:
        spec = hosted_spec(architecture, values)
    return replace(spec, config=json.dumps(values, sort_keys=True))
