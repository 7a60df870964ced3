"""The media pool with its jobs run in the test's own process, which has loaded torch already."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

from kvrelay_router.multimodal.limits import MediaLimits
from kvrelay_router.multimodal.messages import JobMessage
from kvrelay_router.multimodal.pool import MediaPool
from kvrelay_router.multimodal.preprocess.jobs import Jobs
from kvrelay_router.multimodal.registry import media_support


def media_pool(folder, limits=None, tokenizer_folder=None) -> MediaPool:
    limits = limits or MediaLimits()
    return MediaPool(folder, media_support(folder), limits, False, tokenizer_folder)


class JobsHere:
    """Replaces `JobRunner`, and keeps the jobs that it was given."""

    def __init__(self, setup):
        self.jobs = Jobs(setup)
        self.seen = []

    async def start(self):
        return self.jobs.description()

    async def close(self):
        pass

    async def run(self, job):
        self.seen.append(job)
        return as_sent(self.jobs.run(as_sent(job)))


def as_sent(message):
    return JobMessage(json.loads(json.dumps(message.fields)), message.blobs)


def pool_here(folder, limits=None):
    """Not yet started."""
    pool = media_pool(folder, limits)
    pool._processes = JobsHere(pool._processes._setup)
    return pool


def prepare_in(pool, tokens, attachments, options=None, salt=b"", max_tokens=2**31):
    return pool.prepare(list(tokens), attachments, options or {}, salt=salt, max_tokens=max_tokens)


def prepare_here(folder, tokens, attachments, options=None):
    async def prepare():
        pool = pool_here(folder)
        await pool.start()
        return await prepare_in(pool, tokens, attachments, options)

    with ThreadPoolExecutor(1) as thread:  # the caller may be inside an event loop
        return thread.submit(asyncio.run, prepare()).result()
