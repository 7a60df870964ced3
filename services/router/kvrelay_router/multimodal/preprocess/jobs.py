"""The work of a decoding process: a file becomes items, or a prompt gets its positions."""

from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from transformers import AutoTokenizer

from kvrelay.config.model_files import without_byte_order_marks
from kvrelay.core.media_tensors import pack
from kvrelay.errors import InvalidRequest, SetupError
from kvrelay_router.multimodal.frame_sampling import FrameSampling
from kvrelay_router.multimodal.limits import MediaLimits
from kvrelay_router.multimodal.messages import JobMessage, prompt_message, read_prompt
from kvrelay_router.multimodal.preprocess.families.family import Item, Preprocessor
from kvrelay_router.multimodal.preprocess.images import decode_image
from kvrelay_router.multimodal.preprocess.videos import decode_video

_MAX_ERROR_CHARACTERS = 400
_NUMBER_TYPES = {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.bool}
_NUMBER_TYPES |= {torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8}


class Jobs:
    def __init__(self, setup: dict[str, Any]) -> None:
        self.limits = MediaLimits(**setup["limits"])
        module, _, name = setup["family"].partition(":")
        family = getattr(
            import_module(f"kvrelay_router.multimodal.preprocess.families.{module}"), name
        )
        with (
            without_byte_order_marks(Path(setup["tokenizer_folder"])) as tokenizer_folder,
            without_byte_order_marks(Path(setup["folder"])) as folder,
        ):
            tokenizer = _load_tokenizer(tokenizer_folder, setup["trust_remote_code"])
            if setup["new_tokens"]:
                tokenizer.add_tokens(list(setup["new_tokens"]), special_tokens=True)
            self.family: Preprocessor = family(folder, tokenizer)
        for kind, marker in self.family.markers.items():
            if marker in (None, tokenizer.unk_token_id):
                raise SetupError(
                    f"The tokenizer in {setup['tokenizer_folder']} has no token that stands for "
                    f"the model's {kind}s: pass the model's own as --tokenizer-path."
                )

    def description(self) -> JobMessage:
        arranges = type(self.family).arrange is not Preprocessor.arrange
        return JobMessage({"markers": dict(self.family.markers), "arranges": arranges})

    def run(self, job: JobMessage) -> JobMessage:
        try:
            if job.fields["job"] == "arrange":
                return prompt_message(self.family.arrange(read_prompt(job), job.fields["options"]))
            return self._prepare(job.fields, job.blobs[0])
        except InvalidRequest as error:
            return JobMessage(
                {"error": error.message[:_MAX_ERROR_CHARACTERS], "param": error.param}
            )
        except Exception as error:  # a processor refuses odd shapes with whatever comes to hand
            if isinstance(error, MemoryError) or "allocate memory" in str(error):
                limit = self.limits.memory_bytes
                return JobMessage(
                    {"error": f"it needs more than the limit of {limit} bytes of memory"}
                )
            reason = f"the model's processor cannot take it ({type(error).__name__}: {error})"
            return JobMessage({"error": reason[:_MAX_ERROR_CHARACTERS]})

    def _prepare(self, job: dict[str, Any], data: bytes) -> JobMessage:
        items = self._items(job, data)
        if len(items) > self.limits.max_items:
            raise InvalidRequest(
                f"{len(items)} items are over the limit of {self.limits.max_items}"
            )
        blobs = [pack(item.tensors, job["salt"]) for item in items]
        if (size := sum(map(len, blobs))) > self.limits.max_prepared_bytes:
            raise InvalidRequest(
                f"its tensors have {size} bytes, over the limit of {self.limits.max_prepared_bytes}"
            )
        described = [
            (item.tokens, item.row_token, dict(item.facts), item.opening) for item in items
        ]
        return JobMessage({"items": described}, blobs)

    def _items(self, job: dict[str, Any], data: bytes) -> list[Item]:
        family, options = self.family, job["options"]
        if job["is_processed"]:
            if items := family.split(job["kind"], _load_processor_output(data)):
                return items
            raise InvalidRequest(f"the processor's output holds no {job['kind']}")
        if job["kind"] == "image":
            return [family.image(decode_image(data, self.limits), job["several"], options)]
        sampling = FrameSampling.read(options, self.limits, family.default_frames)
        video = decode_video(data, sampling, family.choose_frames, self.limits)
        return [family.video(video, options)]


def _load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        reason = " ".join(str(error).split())[:_MAX_ERROR_CHARACTERS]
        raise SetupError(
            f"Images need the model's tokenizer, and {folder} holds none that loads ({reason}): "
            "pass --tokenizer-path."
        ) from error


def _load_processor_output(data: bytes) -> dict[str, torch.Tensor]:
    try:
        tensors = load(data)
    except (SafetensorError, KeyError, ValueError) as error:
        raise InvalidRequest(f"a processor's output must be safetensors ({error})") from error
    for name, tensor in tensors.items():
        if tensor.dtype not in _NUMBER_TYPES:
            raise InvalidRequest(f"{name!r} has the type {tensor.dtype}, which is not supported")
        if tensor.is_floating_point() and not tensor.float().isfinite().all():
            raise InvalidRequest(f"{name!r} has values that are not finite")
    return tensors
