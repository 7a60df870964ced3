"""The media pool with its jobs run in the test's own process, which has loaded torch already."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

from kvrelay.media.jobs import Jobs
from kvrelay.media.limits import MediaLimits
from kvrelay.media.messages import Message
from kvrelay.media.pool import MediaPool
from kvrelay.media.support import media_support


class JobsHere:
    """Stands where `Processes` does, and keeps the jobs that it was given."""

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
    return Message(json.loads(json.dumps(message.fields)), message.blobs)


def pool_here(folder, limits=None):
    """Not yet started."""
    pool = MediaPool(folder, media_support(folder), limits or MediaLimits())
    pool._processes = JobsHere(pool._processes._setup)
    return pool


def prepare_here(folder, tokens, attachments, options=None):
    async def prepare():
        pool = pool_here(folder)
        await pool.start()
        return await pool.prepare(list(tokens), attachments, options)

    with ThreadPoolExecutor(1) as thread:  # the caller may be inside an event loop
        return thread.submit(asyncio.run, prepare()).result()
