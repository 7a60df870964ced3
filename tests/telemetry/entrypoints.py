"""A router's real entrypoints before a site's real workers, all on the test's event loop."""

import contextlib

from prometheus_client.parser import text_string_to_metric_families

from kvrelay.config.settings import ModelSettings
from kvrelay_router.dispatch.worker_metrics import FleetMetrics
from kvrelay_router.entrypoints.server import serve_entrypoints
from tests.router.harness import clients_of, router_settings
from tests.support.fleets import site_of


@contextlib.asynccontextmanager
async def served_site(model, *roles, **flags):
    async with site_of(model, *roles, **flags) as site:
        core, settings = await site.router(disaggregate="always"), router_settings()
        tokens_only = ModelSettings(str(model), skip_tokenizer_init=True)
        async with (
            serve_entrypoints(core.dispatcher, tokens_only, settings) as engine,
            clients_of(core, settings) as router,
        ):
            engine.metrics.of_workers = FleetMetrics(core.fleet, core.dispatcher.filter).exposition
            yield site, router


def body(prompt, new_tokens=4, **fields):
    sampling = {"max_new_tokens": new_tokens, "ignore_eos": True, "temperature": 0}
    sampling |= fields.pop("sampling_params", {})
    return {"input_ids": prompt, "sampling_params": sampling, **fields}


class Scrape:
    def __init__(self, text):
        self.families = list(text_string_to_metric_families(text))
        self.samples = [sample for family in self.families for sample in family.samples]

    def values(self, name, **labels):
        return [
            sample.value
            for sample in self.samples
            if sample.name == f"kvrelay_{name}" and labels.items() <= sample.labels.items()
        ]

    def one(self, name, **labels):
        (value,) = self.values(name, **labels)
        return value


async def scrape(router):
    return Scrape((await router.http.get("/metrics")).text)
