"""Pictures across the split: who needs pixels, and what never changes an answer."""

import asyncio
import threading
from dataclasses import replace

import pytest

from kvrelay.core.media_layout import Run
from kvrelay.core.sampling_params import ScoringParams
from kvrelay.errors import InvalidRequest, RequestError
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.worker import media_upload
from kvrelay_router.core.media import Media
from tests.support.fleets import begun, client_of, reported, site_of
from tests.support.gates import StepGate, decoded_together
from tests.support.in_process import counters, in_process_cluster, until
from tests.support.preparing import prepare_here
from tests.support.vision_families import save_smolvlm
from tests.support.vision_models import attached, picture

IMAGE = 259
PREAMBLE = list(range(10, 45))
SAMPLED = {"temperature": 1.0, "seed": 3}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_smolvlm(tmp_path_factory.mktemp("smolvlm"))


@pytest.fixture(scope="module")
def prompts(model):
    """Two with the same tokens and another picture, and one with both pictures."""
    one, other = attached(picture(1)), attached(picture(2))
    return [
        prepare_here(model, [*PREAMBLE, *[IMAGE, 7] * len(pictures), 8, 9], pictures)
        for pictures in ([one], [other], [one, other])
    ]


@pytest.fixture(scope="module")
def plain(model, prompts):
    async def run_alone():
        options = {"disable_radix_cache": True, "disable_cuda_graph": True, "vision_cache_mb": 0}
        async with in_process_cluster(model, colocated=True, **options) as cluster:
            return [(await ask(cluster, prompt)).tokens for prompt in prompts]

    return asyncio.run(run_alone())


def ask(cluster, prompt, question=None, new_tokens=40, **options):
    tokens = prompt.tokens[:-3] + question if question else prompt.tokens
    return cluster.generate(tokens, new_tokens, media=prompt.media, **SAMPLED | options)


def encoder_runs(worker):
    return worker.encoder.counters.runs


class EncoderGate:
    """Holds a worker's vision encoder in the middle of a picture."""

    def __init__(self, worker):
        self.reached, self.opened = threading.Event(), threading.Event()
        self.was_stopped = False
        encoder = worker.engine.decoder.encoder
        self._features, encoder.features = encoder.features, self._held

    def _held(self, tensors, on_progress):
        self.reached.set()
        self.was_stopped = True
        while not self.opened.wait(0.002):
            on_progress()
        self.was_stopped = False
        return self._features(tensors, on_progress)


async def test_the_encoder_runs_once_where_the_prompt_is_computed(model, prompts, plain):
    async with in_process_cluster(model, "auto", chunked_prefill_size=3) as cluster:
        assert (await ask(cluster, prompts[0])).tokens == plain[0]
    assert (encoder_runs(cluster.prefill), encoder_runs(cluster.decode)) == (1, 0)
    assert (
        cluster.decode.status.uploads.received_bytes
        == 0
        < cluster.prefill.status.uploads.received_bytes
    )
    assert not cluster.fleet.media._tensors


@pytest.mark.parametrize("mode", ["auto", "always", "never"])
async def test_a_second_question_skips_the_encoder_and_the_prefill(model, prompts, mode):
    prompt = prompts[0]
    image_end = prompt.media.layout.runs[-1].stop
    assert image_end % 16, "the picture must end in the page where the question begins"
    async with in_process_cluster(model, mode) as cluster:
        workers = cluster.prefill, cluster.decode
        await ask(cluster, prompt, [1] * 20)
        rows = sum(counters(worker).prompt_rows for worker in workers)
        second = await ask(cluster, prompt, [2] * 20)
        assert sum(map(encoder_runs, workers)) == 1
        assert second.route.cached_tokens == image_end // 16 * 16
        assert sum(counters(worker).prompt_rows for worker in workers) - rows < 16 + 20
        await cluster.dispatcher.admin.flush_cache()
        assert (await ask(cluster, prompt, [2] * 20)).tokens == second.tokens
        assert sum(map(encoder_runs, workers)) == 2


async def test_another_picture_shares_only_the_text_before_it(model, prompts, plain):
    assert prompts[0].tokens == prompts[1].tokens and plain[0] != plain[1]
    async with in_process_cluster(model) as cluster:
        await cluster.generate([*PREAMBLE, 1], 1)
        answers = [await ask(cluster, prompt) for prompt in prompts[:2]]
    assert [answer.route.cached_tokens for answer in answers] == [32, 32]
    assert [answer.tokens for answer in answers] == plain[:2]


async def test_tenants_do_not_share_the_encoders_results(model, prompts):
    async with in_process_cluster(model) as cluster:
        for salt in ("a", "b"):
            assert (await ask(cluster, prompts[0], cache_salt=salt)).route.cached_tokens == 0
    assert encoder_runs(cluster.prefill) == 2


@pytest.mark.parametrize(
    "options",
    [
        {"colocated": True, "chunked_prefill_size": 7, "cpu_threads": 1},
        {"transport": "nixl", "page_size": 5, "speculative_algorithm": "ngram"},
    ],
    ids=str,
)
async def test_in_a_batch_cold_and_then_cached(model, prompts, plain, options):
    async with in_process_cluster(model, **options) as cluster:
        for _ in range(2):
            answers = await asyncio.gather(*(ask(cluster, prompt) for prompt in prompts))
            assert [answer.tokens for answer in answers] == plain
        assert encoder_runs(cluster.prefill or cluster.decode) == 2


async def test_after_retraction_with_nothing_cached(model, prompts, plain):
    tokens = sum(-(-len(prompt.tokens) // 16) + 1 for prompt in prompts) * 16
    options = {"disable_radix_cache": True, "vision_cache_mb": 0, "max_total_tokens": tokens}
    async with in_process_cluster(model, colocated=True, **options) as cluster:
        answers = await decoded_together(cluster.decode, *(ask(cluster, p) for p in prompts))
    assert sum(answer.route.retractions for answer in answers) > 0
    assert [answer.tokens for answer in answers] == plain


async def test_a_stream_moves_to_a_worker_that_has_never_seen_its_picture(model, prompts, plain):
    async with site_of(model, "decode", "decode") as site:
        cluster = await site.router()
        gates = {worker.description.id: StepGate(worker, allowed=6) for worker in site.workers}
        prompt = prompts[2]
        first, rest = await begun(cluster, prompt.tokens, 40, media=prompt.media, **SAMPLED)
        del gates[first.route.decode_worker]
        await site.stop(site.worker(first.route.decode_worker))
        gates.popitem()[1].allow()
        tokens, route = await rest
        assert (tokens, route.migrations) == (plain[2], 1)
        assert encoder_runs(site.workers[0]) == 2


async def test_decode_takes_the_picture_over_from_a_dead_prefill_worker(model, prompts, plain):
    async with site_of(model, "prefill", "decode") as site:
        cluster, (prefill, decode) = await site.router(), site.workers
        gate = EncoderGate(prefill)
        answer = asyncio.create_task(ask(cluster, prompts[0]))
        await until(gate.reached.is_set)
        await site.stop(prefill)
        gate.opened.set()
        assert (await answer).tokens == plain[0]
        assert encoder_runs(decode) == 1


async def test_routers_know_a_pictures_pages_by_the_workers_hashes(model, prompts):
    async with site_of(model, "decode", "decode") as site:
        first, second = await site.router(), await site.router()
        await first.generate([1, 2, 3], 1)  # so that the routers' turns differ
        answer = await ask(first, prompts[0])
        await reported(second, *site.workers)
        again = await ask(second, prompts[0])
        assert again.route.decode_worker == answer.route.decode_worker
        assert again.route.cached_tokens > len(PREAMBLE) + 16


async def test_prompt_logprobs_see_the_picture(model, prompts, plain):
    prompt = prompts[0]
    whole = prompt.tokens + [token.id for token in plain[0]]
    scoring = ScoringParams(len(prompt.tokens))
    async with in_process_cluster(model) as cluster:
        assert (await cluster.score(whole, scoring, media=prompt.media)).tokens == plain[0]


@pytest.mark.parametrize("colocated", [False, True])
async def test_text_flows_past_a_busy_encoder_and_an_abort_stops_it(
    model, prompts, plain, colocated
):
    async with in_process_cluster(model, colocated=colocated) as cluster:
        gate = EncoderGate(cluster.prefill or cluster.decode)
        answer = asyncio.create_task(ask(cluster, prompts[0]))
        await until(gate.reached.is_set)
        assert len((await cluster.generate(list(range(100)), 20)).tokens) == 20
        answer.cancel()
        await cluster.settle()
        await asyncio.wrap_future((cluster.prefill or cluster.decode).encoder._thread.submit(int))
        assert gate.was_stopped
        gate.opened.set()
        assert (await ask(cluster, prompts[0])).tokens == plain[0]


async def test_an_encoder_that_fails_costs_only_its_request(model, prompts, plain, monkeypatch):
    def out_of_memory(tensors, on_progress):
        raise MemoryError

    async with in_process_cluster(model, colocated=True) as cluster:
        with monkeypatch.context() as patch:
            patch.setattr(cluster.decode.engine.decoder.encoder, "features", out_of_memory)
            with pytest.raises(RequestError, match="vision encoder failed"):
                await ask(cluster, prompts[0])
        assert (await ask(cluster, prompts[0])).tokens == plain[0]


async def test_placeholders_that_do_not_match_the_encoders_rows_are_refused(model, prompts):
    prompt = prompts[0]
    layout = replace(prompt.media.layout, runs=prompt.media.layout.runs[:-1])
    async with in_process_cluster(model) as cluster:
        with pytest.raises(InvalidRequest, match=r"gives \d+ rows, for \d+ placeholders"):
            await ask(cluster, replace(prompt, media=replace(prompt.media, layout=layout)))


async def test_a_text_model_refuses_media(tiny_model, prompts):
    layout = replace(prompts[0].media.layout, runs=(Run(1, 2, b"x"),))
    async with in_process_cluster(tiny_model, colocated=True) as cluster:
        with pytest.raises(InvalidRequest, match="no images"):
            await cluster.generate([1, 2, 3], media=Media(layout, {}))


async def test_bytes_with_another_digest_are_never_used(model, prompts, monkeypatch):
    monkeypatch.setattr(media_upload, "_FETCH_SECONDS", 0.5)
    [digest], [other] = prompts[0].media.tensors, prompts[1].media.tensors.values()
    swapped = replace(prompts[0], media=replace(prompts[0].media, tensors={digest: other}))
    async with in_process_cluster(model, colocated=True) as cluster:
        with pytest.raises(RequestError, match="No router sent"):
            await ask(cluster, swapped)
        uploads = client_of(cluster, cluster.decode)._uploads
        await uploads.Upload(iter([pb.UploadRequest(digest=b"unwanted", data=b"x")]))
    assert encoder_runs(cluster.decode) == 0
    assert cluster.decode.status.uploads.received_bytes % len(other) == 0
