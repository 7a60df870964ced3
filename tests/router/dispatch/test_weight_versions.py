"""One `weight_version` never gives two answers: through updates, rollouts and overwritten files."""

import asyncio
import shutil

import pytest

from kvrelay.errors import InvalidRequest, Unavailable
from kvrelay_router.dispatch.worker_metrics import FleetMetrics
from tests.support.fleets import begun, client_of, site_of
from tests.support.gates import StepGate
from tests.support.in_process import until
from tests.support.tiny_models import (
    logprob_errors,
    random_tokens,
    save_tiny_adapter,
    save_tiny_model,
)

PROMPT = random_tokens(40, seed=0)
WEIGHTS = "model.safetensors"


@pytest.fixture(scope="module")
def third_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("third"), seed=2)


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "served")


async def version_from(model, router):
    """That of an answer, which must be the one that transformers gives for `model`."""
    answer = await router.generate(PROMPT)
    assert max(logprob_errors(model, PROMPT, answer.tokens)) < 0.05
    return answer.route.weight_version


async def restarted(site, router, worker, **options):
    reborn = await site.restart(worker, **options)
    client = client_of(router, reborn)
    await until(lambda: client.description.id == reborn.description.id and client.state == "ready")
    return reborn


async def mismatches(router):
    text = await FleetMetrics(router.fleet, router.dispatcher.filter).exposition(())
    lines = text.decode().splitlines()
    return sum(float(x.split()[-1]) for x in lines if x.startswith("kvrelay_worker_weights_mis"))


async def test_a_label_never_passes_to_other_weights(tiny_model, newer_model, third_model):
    async with site_of(tiny_model, "decode") as site:
        router = await site.router()
        update, first = router.update_weights, await version_from(tiny_model, router)
        await update(str(newer_model), version="second")
        await update(str(newer_model))
        assert await version_from(newer_model, router) == "second"

        await update(str(third_model))
        assert await version_from(third_model, router) not in (first, "second")
        other = await site.router()  # which was never told of them
        for taken in (first, "second"):
            with pytest.raises(InvalidRequest, match="belongs to other weights"):
                await other.update_weights(str(third_model), version=taken)

        await update(str(newer_model), version="second")
        await update(str(tiny_model))
        assert await version_from(tiny_model, router) == first


async def test_the_label_of_an_update_that_was_rolled_back_stays_with_its_weights(
    tiny_model, newer_model, third_model
):
    async def fail(*arguments):
        raise InvalidRequest("Its disk has failed.")

    async with site_of(tiny_model, "prefill", "decode") as site:
        router = await site.router()
        update = router.update_weights
        await update(str(tiny_model), version="first")
        site.workers[0].engine.weights.swap = fail
        with pytest.raises(InvalidRequest, match="Its disk has failed"):
            await update(str(newer_model), version="second")
        assert await version_from(tiny_model, router) == "first"
        with pytest.raises(InvalidRequest, match="belongs to other weights"):
            await update(str(third_model), version="second")


@pytest.mark.parametrize("roles", [("prefill", "decode"), ("decode",)])
async def test_overwritten_files_are_reported_until_one_call_adopts_them(
    folder, newer_model, third_model, roles, caplog
):
    async with site_of(folder, *roles) as site:
        router = await site.router()
        versions = [await version_from(folder, router)]
        for model in (newer_model, third_model):  # the second time, after an update
            caplog.clear()
            shutil.copy(model / WEIGHTS, folder)
            await restarted(site, router, site.workers[-1])
            versions.append(await version_from(model, router))
            info = (await router.dispatcher.workers())[-1]
            assert (info.model_path, info.weight_version) == (str(folder), versions[-1])
            assert "/update_weights_from_disk" in info.reason
            assert info.reason in caplog.text
            assert await mismatches(router)

            await router.update_weights(str(folder))
            infos = await router.dispatcher.workers()
            assert {(x.weight_version, x.reason) for x in infos} == {(versions[-1], "")}
            assert not await mismatches(router)
        assert len(set(versions)) == 3


async def test_a_live_worker_outlasts_its_files(folder, tiny_model):
    async with site_of(folder, "decode") as site:
        router = await site.router()
        (folder / WEIGHTS).write_bytes(b"")
        await version_from(tiny_model, router)


async def test_a_stream_whose_files_were_overwritten_fails_rather_than_mix(folder, newer_model):
    async with site_of(folder, "decode") as site:
        router = await site.router()
        StepGate(site.workers[0], allowed=3)
        _, stream = await begun(router, PROMPT, 30)
        shutil.copy(newer_model / WEIGHTS, folder)
        await site.restart(site.workers[0])
        with pytest.raises(Unavailable, match="no worker has the request's any more"):
            await stream


async def test_a_worker_that_finds_an_updates_files_overwritten_says_what_to_do(
    tiny_model, folder, newer_model, third_model
):
    async with site_of(tiny_model, "decode") as site:
        router = await site.router()
        shutil.copy(newer_model / WEIGHTS, folder)
        await router.update_weights(str(folder), version="second")
        shutil.copy(third_model / WEIGHTS, folder)
        client = client_of(router, await site.restart(site.workers[0]))
        await until(lambda: "/update_weights_from_disk" in client.weights_problem)
        assert (client.state, await mismatches(router)) == ("starting", 1)

        waiting = asyncio.create_task(version_from(third_model, router))
        await router.update_weights(str(folder), version="third")
        assert await waiting == "third"


@pytest.mark.parametrize("was_updated", [False, True])
async def test_a_rollout_to_another_model_serves_both_and_says_which(
    tiny_model, newer_model, third_model, was_updated
):
    async with site_of(tiny_model, "decode", "decode") as site:
        router, (first, second) = await site.router(), site.workers
        old_model = newer_model if was_updated else tiny_model
        if was_updated:
            await router.update_weights(str(newer_model), version="second")
        old = await version_from(old_model, router)

        await restarted(site, router, first, model=third_model)
        paths = router.dispatcher.catalog().weight_versions
        (new,) = paths.keys() - {old}
        assert paths == {old: str(old_model), new: str(third_model)}
        for seed in range(2):
            answer = await router.generate(prompt := random_tokens(10, seed))
            model = {old: old_model, new: third_model}[answer.route.weight_version]
            assert max(logprob_errors(model, prompt, answer.tokens)) < 0.05
        assert [info.reason for info in await router.dispatcher.workers()] == ["", ""]

        await restarted(site, router, second, model=third_model)
        catalog = router.dispatcher.catalog()
        assert (catalog.weight_version, catalog.weights_path) == (new, str(third_model))
        assert await version_from(third_model, router) == new
        await router.update_weights(str(tiny_model), version="back")
        assert await version_from(tiny_model, router) == "back"


async def test_an_overwritten_adapter_is_reported_until_one_call_adopts_it(tiny_model, tmp_path):
    path = str(save_tiny_adapter(tmp_path, tiny_model, seed=0))
    flags = {"lora_paths": [f"tuned={path}"]}
    async with site_of(tiny_model, "prefill", "decode", **flags) as site:
        router = await site.router()
        base, old = await router.generate(PROMPT), await router.generate(PROMPT, adapter="tuned")
        save_tiny_adapter(tmp_path, tiny_model, seed=1)
        await restarted(site, router, site.workers[1], **flags)
        new = await router.generate(PROMPT, adapter="tuned")
        assert new.tokens != old.tokens
        assert len({each.route.system_fingerprint for each in (base, old, new)}) == 3
        assert all(
            "/load_lora_adapter" in info.reason for info in await router.dispatcher.workers()
        )

        await router.dispatcher.admin.load_adapter("tuned", path)
        answer = await router.generate(PROMPT, 8, "apart", adapter="tuned")
        assert (answer.tokens, answer.route.transferred_tokens) == (new.tokens, 39)
        assert not await mismatches(router)

        save_tiny_adapter(tmp_path, tiny_model, seed=0)
        await router.dispatcher.admin.load_adapter("tuned", path)
        assert (await router.generate(PROMPT, adapter="tuned")).tokens == old.tokens
