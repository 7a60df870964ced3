"""Specs are plain data."""

import subprocess
import sys
from dataclasses import replace

import pytest

from kvrelay.config.layer_specs import SelfAttentionSpec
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


def test_a_refused_update_names_the_layer_that_differs():
    served = decoder_spec(MIXTRAL | {"num_hidden_layers": 30})
    windowed = replace(served, attentions=(*served.attentions[:-1], SelfAttentionSpec(window=8)))
    with pytest.raises(SetupError, match=r"attention in layer 29 is .*window=8"):
        check_same_arithmetic(windowed, served)
    with pytest.raises(SetupError, match="number of layers is 31, and must stay 30"):
        check_same_arithmetic(decoder_spec(MIXTRAL | {"num_hidden_layers": 31}), served)
