"""Specs are plain data."""

import subprocess
import sys
from dataclasses import replace

import pytest

from kvrelay.config.layer_specs import SelfAttentionSpec
from kvrelay.distributed.sharding import tp_sizes
from kvrelay.errors import SetupError
from kvrelay.models.config_checks import check_same_arithmetic
from kvrelay.models.registry import decoder_spec
from tests.support.tiny_models import TINY_SHAPE

MIXTRAL = TINY_SHAPE | {"architectures": ["MixtralForCausalLM"]}


def test_a_text_familys_spec_is_hashable_and_needs_no_torch():
    program = (
        "import sys; from kvrelay.models.registry import decoder_spec; "
        f"hash(decoder_spec({MIXTRAL})); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


GEMMA4 = {"layer_types": ["sliding_attention", "full_attention"], "hidden_size_per_layer_input": 0}
NEMOTRON = {"hybrid_override_pattern": "*E"}


@pytest.mark.parametrize(
    ("family", "fields", "reason"),
    [
        ("GptOss", {"swiglu_limit": 5.0}, "swiglu_limit 5.0 is not supported"),
        ("Llama4", {"rope_scaling": {"type": "yarn", "factor": 4}}, "with use_qk_norm"),
        ("Gemma4", GEMMA4 | {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("Gemma4", GEMMA4 | {"num_kv_shared_layers": 1}, "no earlier one of its kind"),
        ("Gemma4", GEMMA4 | {"per_layer_config": {"1": {"sliding_window": 4}}}, "layer 1 may"),
        ("Gemma4", GEMMA4 | {"hidden_size_per_layer_input": 8}, "vocab_size_per_layer_input"),
        ("NemotronH", {"hybrid_override_pattern": "*X"}, "must list the layers"),
        ("NemotronH", NEMOTRON | {"moe_latent_size": 8, "mlp_bias": True}, "mlp_bias"),
        ("Qwen3_5", {"attn_output_gate": False}, "attn_output_gate"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_arithmetic_that_a_family_cannot_follow_is_refused(family, fields, reason):
    with pytest.raises(SetupError, match=reason):
        decoder_spec(TINY_SHAPE | fields | {"architectures": [f"{family}ForCausalLM"]})


def test_ranks_must_suit_the_kv_heads_of_every_layer():
    heads = {"num_attention_heads": 12, "num_key_value_heads": 6, "num_global_key_value_heads": 2}
    config = TINY_SHAPE | GEMMA4 | heads | {"architectures": ["Gemma4ForCausalLM"]}
    assert tp_sizes(decoder_spec(config)) == [1, 2, 3, 6, 12]
    assert tp_sizes(decoder_spec(config | {"attention_k_eq_v": True})) == [1, 2, 6, 12]


def test_a_refused_update_names_the_layer_that_differs():
    served = decoder_spec(MIXTRAL | {"num_hidden_layers": 30})
    windowed = replace(served, attentions=(*served.attentions[:-1], SelfAttentionSpec(window=8)))
    with pytest.raises(SetupError, match=r"attention in layer 29 is .*window=8"):
        check_same_arithmetic(windowed, served)
    with pytest.raises(SetupError, match="number of layers is 31, and must stay 30"):
        check_same_arithmetic(decoder_spec(MIXTRAL | {"num_hidden_layers": 31}), served)
