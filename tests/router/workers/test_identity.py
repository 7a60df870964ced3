"""Workers whose flags change the model's arithmetic never serve beside others."""

import pytest

from kvrelay.config.settings import FleetSettings
from kvrelay.errors import Unavailable
from kvrelay.rpc.identity import architecture_of, model_flags
from kvrelay.v1 import worker_pb2 as pb
from kvrelay_router.workers.membership import Expected
from kvrelay_router.workers.registry import WorkerRegistry
from tests.support.fleets import client_of, site_of
from tests.support.in_process import until
from tests.support.tiny_models import logprob_errors, random_tokens, save_tiny_model

PROMPT = random_tokens(20, seed=0)
DUMMY = {"load_format": "dummy"}
OTHER_EPS = {"json_model_override_args": '{"rms_norm_eps": 0.5}'}


async def router_with(site, model, flags=None):
    """Given `flags`. It returns once it has met them all."""
    flags, workers = flags or {}, site.workers
    overrides = flags.get("json_model_override_args")
    own = model_flags(
        model,
        overrides,
        dummy_weights="load_format" in flags,
        is_embedding=False,
        language_model_only=False,
    )
    prefill, decode = (
        ",".join(each.address for each in workers if each.description.role == role)
        for role in ("prefill", "decode")
    )
    fleet = WorkerRegistry(FleetSettings(prefill, decode))
    router = await site.follow(fleet, Expected(architecture_of(model, overrides), flags=own))
    await until(lambda: all(client.up_since for client in fleet.clients))
    return router


async def test_mismatched_workers_are_refused_though_they_come_first_and_are_more(
    tiny_model, caplog
):
    fewer_layers = {"json_model_override_args": '{"num_hidden_layers":1}'}
    other_theta = {"json_model_override_args": '{"rope_parameters": {"rope_theta": 7.0}}'}
    async with site_of(tiny_model) as site:
        mismatched = [
            (reason, await site.start("decode", model_flags=flags))
            for reason, flags in (
                ("it has --load-format dummy,", DUMMY),
                ("it has --load-format dummy,", DUMMY),
                ('"num_hidden_layers": 1', DUMMY | fewer_layers),
                ('"rms_norm_eps": 0.5', OTHER_EPS),
                ('"rope_theta": 7.0', other_theta),
                ("it has --is-embedding", {"is_embedding": True}),
            )
        ]
        real = await site.start("decode")
        router = await router_with(site, tiny_model)

        for reason, worker in mismatched:
            info = await client_of(router, worker).info()
            assert info.state == "down"
            assert reason in info.reason
            assert info.reason in caplog.text
        for _ in range(3):
            answer = await router.generate(PROMPT)
            assert answer.route.decode_worker == real.description.id
        assert max(logprob_errors(tiny_model, PROMPT, answer.tokens)) < 0.05

        await until(lambda: real.status.is_accepted)
        assert not any(worker.status.is_accepted for _, worker in mismatched)  # so none is ready
        await site.stop(real)
        await until(lambda: not client_of(router, real).up_since)
        assert not router.fleet.members


async def test_dummy_workers_serve_only_a_router_that_asks_for_them(tiny_model):
    async with site_of(tiny_model, "prefill", "decode", model_flags=DUMMY) as site:
        with pytest.raises(Unavailable, match="No decode worker"):
            await (await router_with(site, tiny_model)).generate(PROMPT)
        router = await router_with(site, tiny_model, DUMMY)
        assert len((await router.generate(PROMPT)).tokens) == 8


async def test_a_router_without_overrides_takes_those_that_every_worker_has(tiny_model):
    async with site_of(tiny_model, "prefill", "decode", model_flags=OTHER_EPS) as site:
        router, (prefill, _) = await router_with(site, tiny_model), site.workers
        overridden = await router.generate(PROMPT)
        assert max(logprob_errors(tiny_model, PROMPT, overridden.tokens)) > 0.05

        plain = await site.restart(prefill)
        await until(lambda: "refused" in client_of(router, plain).reason)
        assert (await router.generate(PROMPT)).tokens == overridden.tokens

        other = {"json_model_override_args": '{"rms_norm_eps": 0.25}'}
        assert not (await router_with(site, tiny_model, other)).fleet.members


def test_overrides_are_compared_by_what_they_change(tiny_model):
    def flags(overrides):
        return model_flags(
            tiny_model,
            overrides,
            dummy_weights=False,
            is_embedding=False,
            language_model_only=False,
        )

    assert flags('{"num_hidden_layers": 2}') == flags("{}") == flags(None) == pb.ModelFlags()
    assert flags('{"a": 1, "b": 2}') == flags('{"b":2,"a":1}') != flags('{"a": 1, "b": 3}')
    assert "num_hidden_layers 1" in architecture_of(tiny_model, '{"num_hidden_layers": 1}')


async def test_a_context_length_or_a_format_that_changes_the_arithmetic_is_refused(tmp_path):
    dynamic = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10000.0}
    model = save_tiny_model(tmp_path, max_position_embeddings=64, rope_parameters=dynamic)
    async with site_of(model) as site:
        mismatched = {
            "--context-length 200": await site.start("decode", context_length=200),
            "quantization=int8": await site.start("decode", context_length=64, quantization="int8"),
            "weights=float32": await site.start("decode", context_length=64, dtype="float32"),
        }
        fitting = [await site.start("decode", context_length=length) for length in (48, 64)]
        router = await router_with(site, model)
        assert router.fleet.members == sorted(
            (client_of(router, each) for each in fitting), key=lambda client: client.up_since
        )
        for reason, worker in mismatched.items():
            assert reason in client_of(router, worker).reason
        # They could serve once the others have left, and a rollout must get that far.
        await until(lambda: all(worker.status.is_accepted for worker in site.workers))


async def test_workers_that_only_round_differently_serve_under_other_fingerprints(tiny_model):
    async with site_of(tiny_model, "decode", "decode", "decode") as site:
        one, alike, other = site.workers
        other.description.numerics = other.description.numerics.replace("tp=1", "tp=2")

        async def route_of(*workers):
            return (await (await site.router(*workers)).generate(PROMPT)).route

        alone = await route_of(one)
        assert (await route_of(one, alike)).system_fingerprint == alone.system_fingerprint
        router = await site.router(one, other)
        routes = [alone] + [(await router.generate([seed])).route for seed in range(2)]
        assert len({route.system_fingerprint for route in routes}) == 3
        assert len({route.weight_version for route in routes}) == 1
