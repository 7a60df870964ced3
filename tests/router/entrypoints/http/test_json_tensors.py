import json

import numpy as np
import pytest

from kvrelay.errors import InvalidRequest
from kvrelay_router.entrypoints.http.body.json_tensors import LiftedArrays


def parse(text):
    lifted = LiftedArrays(bytearray(text.encode()))
    parsed = json.loads(lifted.rest)
    lifted.put_back(parsed, ["image_data"])
    return parsed


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("shape", [(1,), (1, 1, 1), (2, 1, 3, 5), (3, 90, 80)])
def test_arrays_come_out_as_they_went_in_and_text_is_left_alone(shape, indent):
    pixels = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    item = {"pixel_values": pixels.tolist(), "rows": [[1]], "pixel_mask": (pixels > 0).tolist()}
    text = 'say "pixel_values": [1, 2]'
    parsed = parse(json.dumps({"image_data": [[item]], "text": text}, indent=indent))
    [[found]] = parsed["image_data"]
    np.testing.assert_array_equal(found["pixel_values"], pixels, strict=True)
    np.testing.assert_array_equal(found["pixel_mask"], pixels > 0, strict=True)
    assert (found["rows"], parsed["text"]) == ([[1]], text)


@pytest.mark.parametrize(
    "array",
    ["[]", "[[1,2],[3],[4,5,6]]", "[1,[2]]", "[1,,2]", "[null]", '["1"]', "[[1]", "[", "[{}]"],
)
def test_what_is_no_rectangle_of_numbers_is_refused(array):
    with pytest.raises(InvalidRequest, match="pixel_values must be a rectangular"):
        parse(f'{{"image_data": {{"pixel_values": {array}}}}}')


def test_an_array_elsewhere_is_refused_and_not_lost():
    with pytest.raises(InvalidRequest, match="belong in image_data"):
        parse('{"sampling_params": {"pixel_values": [1]}}')
