import pytest
from transformers import AutoProcessor

from kvrelay.config.hub import model_folder


@pytest.fixture(scope="session")
def smolvlm():
    return model_folder("HuggingFaceTB/SmolVLM-256M-Instruct", weights=False)


@pytest.fixture(scope="session")
def processor(smolvlm):
    return AutoProcessor.from_pretrained(smolvlm, backend="pil")


@pytest.fixture(scope="session")
def small_tiles(smolvlm, processor, tmp_path_factory):
    """SmolVLM's processor with up to 2x2 tiles of 16 pixels and 4 tokens, and unlike channels."""
    folder = tmp_path_factory.mktemp("small-tiles")
    images = type(processor.image_processor)(
        size={"longest_edge": 32},
        max_image_size={"longest_edge": 16},
        image_mean=[0.48, 0.45, 0.4],
        image_std=[0.26, 0.25, 0.27],
    )
    type(processor)(images, processor.tokenizer, image_seq_len=4).save_pretrained(folder)
    (folder / "config.json").symlink_to(smolvlm / "config.json")
    return folder
