"""What published checkpoints have and tiny ones lack. Real sizes need no weights here."""

import logging

import pytest

from kvrelay.config.settings import EngineSettings
from kvrelay.engine.assembly import EngineConfig
from kvrelay_router.multimodal.preprocess.families.family import Video
from tests.support.grid_families import GridModel, generate
from tests.support.in_process import in_process_cluster
from tests.support.preparing import JobsHere, media_pool, pool_here, prepare_in
from tests.support.published_vision import PUBLISHED
from tests.support.quantized_checkpoints import UNQUANTIZED, Awq, save_quantized
from tests.support.vision_models import attached, film, picture, save_json, save_tokenizer


def family_of(published, folder):
    save_tokenizer(folder, ["<image>", "<video>", "[IMG]", "[IMG_BREAK]", "[IMG_END]"])
    save_json(folder, config=published.config)
    if published.encoder:
        (folder / "tower").mkdir()
        save_json(
            folder / "tower", config=published.encoder, preprocessor_config=published.processor
        )
    else:
        save_json(folder, preprocessor_config=published.processor)
    return pool_here(folder)._processes.jobs.family


def video(frames, width, height):
    return Video(film(1, 1, width, height).repeat(frames, 0), [*range(frames)], frames, 2.0)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_model_is_read_without_complaint(name, tmp_path, caplog):
    published = PUBLISHED[name]
    family = family_of(published, tmp_path)
    with caplog.at_level(logging.WARNING, "kvrelay"):
        assert EngineConfig(tmp_path, EngineSettings()).spec().vision
    assert not [each.getMessage() for each in caplog.records if each.name.startswith("kvrelay")]
    assert len(family.image(picture(1, 640, 480), False, {}).tokens) == published.picture_tokens
    if published.video_tokens:
        assert len(family.video(video(4, 640, 480), {}).tokens) == published.video_tokens


def test_qwens_frames_are_bounded_as_by_its_own_tools_unless_more_is_asked(tmp_path):
    family, full_hd = family_of(PUBLISHED["Qwen2-VL-7B-Instruct"], tmp_path), video(2, 1920, 1080)
    assert len(family.video(full_hd, {}).tokens) == 20 * 36
    assert len(family.video(full_hd, {"max_pixels": 10**8}).tokens) == 39 * 69
    assert len(family.image(picture(1, 1920, 1080), False, {}).tokens) == 39 * 69


async def test_glm_images_processor_may_lie_with_its_tokenizer(tmp_path):
    glm, apart = (
        GridModel("glm-image", tmp_path / "vision_language_encoder"),
        tmp_path / "processor",
    )
    expected = glm.prepare("@ in blue", picture(1))
    apart.mkdir()
    for file in [*glm.folder.glob("tokenizer*"), glm.folder / "preprocessor_config.json"]:
        file.rename(apart / file.name)
    pool = media_pool(glm.folder, tokenizer_folder=apart)
    pool._processes = JobsHere(pool._processes._setup)
    await pool.start()
    assert (
        await prepare_in(pool, glm.ids("@ in blue"), [attached(picture(1))], glm.options)
        == expected
    )


async def test_a_qwen_whose_language_half_is_in_awq(tmp_path):
    qwen = GridModel("qwen2-vl", tmp_path / "floats")
    folders = save_quantized(qwen.folder, tmp_path, Awq(), f"{UNQUANTIZED}|visual|down_proj")
    prompt, answers = qwen.prepare("See @ there", picture(1)), []
    for folder in folders:
        async with in_process_cluster(folder, colocated=True, dtype="float32") as cluster:
            answers.append([token.logprob for token in (await generate(cluster, prompt)).tokens])
    assert answers[0] == pytest.approx(answers[1], abs=0.005)
