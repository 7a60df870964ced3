"""What every kvrelay program does as it starts."""

import subprocess
import sys
import tomllib
from pathlib import Path

from tests.support.processes import KVRELAY

PRINTS_ITS_LIMIT = """
import asyncio, resource
from kvrelay.process.service import run_service

async def serve():
    print(*resource.getrlimit(resource.RLIMIT_NOFILE), flush=True)

resource.setrlimit(resource.RLIMIT_NOFILE, (128, 512))
run_service("router", serve, asyncio.Event())
"""


def test_a_service_raises_its_limit_on_descriptors_to_the_hard_one():
    command = [sys.executable, "-c", PRINTS_ITS_LIMIT]
    assert subprocess.check_output(command, text=True, timeout=60).split() == ["512", "512"]


def test_the_command_prints_its_version():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    printed = subprocess.check_output([KVRELAY, "--version"], text=True, timeout=60)
    assert printed == f"kvrelay {project['version']}\n"
