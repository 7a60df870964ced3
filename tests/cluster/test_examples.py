"""Every program in examples/ runs, and prints what it should."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
ELSEWHERE = {"picture.py"}  # needs a vision model: see tests/router/multimodal
EXPECTED = {
    "abort.py": r"^abort after \d+ tokens",
    "async_batch.py": r"France is Paris\n.*Japan is Tokyo",
    "embeddings.py": r"^0\.\d\d A cat .*\n-?0\.\d\d Interest",
    "engine.py": r"Workers: decode\n0: .+\n1: .+",
    "grpc_stubs.py": r"^ Paris",
    "json_output.py": r"City\(name='Paris', continent='\w+', is_capital=\w+\)",
    "openai_chat.py": r"Paris",
    "program.py": r"pet: cat\nage: 52 years\nhome: .+\n[1-9]\d+ of the last prompt's",
    "streaming.py": r"Rome.*\n\[\d+ tokens from \S+\]",
}


@pytest.mark.parametrize("name", sorted({each.name for each in EXAMPLES.glob("*.py")} - ELSEWHERE))
def test_an_example_runs(name, served, small_model):
    argument = {"engine.py": small_model, "openai_chat.py": served.url}.get(
        name, served.grpc_target
    )
    result = subprocess.run(
        [sys.executable, EXAMPLES / name, argument],
        capture_output=True,
        text=True,
        timeout=180,
        env={**os.environ, "no_proxy": "127.0.0.1"},
    )
    assert result.returncode == 0, result.stderr
    assert re.search(EXPECTED[name], result.stdout), result.stdout
