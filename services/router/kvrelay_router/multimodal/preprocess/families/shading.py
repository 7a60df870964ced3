"""Pixels stay bytes until the vision encoder, with a lookup table that normalizes them."""

from typing import Any

import numpy as np
import torch

from kvrelay.core.media_tensors import Shades

AS_BYTES = {"do_rescale": False, "do_normalize": False}  # for a call of an image processor


def shaded(pixels: Any, processor: Any) -> Shades:
    """`pixels` are what that processor gave with `AS_BYTES`."""
    ramp = np.tile(np.arange(256, dtype=np.uint8), (3, 1, 1))
    if processor.do_rescale:
        ramp = processor.rescale(ramp, processor.rescale_factor)
    if processor.do_normalize:
        ramp = processor.normalize(ramp, processor.image_mean, processor.image_std)
    return Shades(torch.as_tensor(pixels), torch.from_numpy(ramp[:, 0]).float())
