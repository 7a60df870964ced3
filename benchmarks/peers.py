"""The servers that kvrelay is compared with, each at the best settings found for it."""

import argparse
import os
import re
import shlex
from pathlib import Path

from benchmarks.servers import Server, usable_cores
from kvrelay.errors import SetupError

# A slot for each request of `batch`, each long enough for `interference`.
LLAMA_FLAGS = "-np 16 -c 36864 --no-kv-unified -fa on -b 512 -ub 512"
_VLLM_STEP_TOKENS = (512, 64)  # small steps shorten its gaps, at some cost to long prompts
_BF16_INSTRUCTIONS = {"avx512_bf16", "amx_bf16", "bf16"}


def add_peer_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--llama-server", type=Path, help="llama.cpp's server program")
    add("--gguf", type=Path, nargs="+", default=[], help="the model for llama.cpp; each is a peer")
    add("--llama-flags", default=LLAMA_FLAGS, help="default: %(default)s")
    add("--vllm-python", type=Path, help="the Python of an environment with vLLM's CPU build")
    add("--peer", action="append", default=[], help="any other server: NAME=COMMAND, with {port}")


def peers_from(args: argparse.Namespace) -> list[Server]:
    if bool(args.llama_server) != bool(args.gguf):
        raise SetupError("--llama-server and --gguf go together.")
    vllm_python = getattr(args, "vllm_python", None)
    files = (args.llama_server, vllm_python, *args.gguf)
    if missing := [path for path in files if path and not path.is_file()]:
        raise SetupError(f"There is no file {missing[0]}.")
    peers = [_vllm(vllm_python, args.model, size) for size in _VLLM_STEP_TOKENS if vllm_python]
    peers += [_llama(args.llama_server, gguf, args.llama_flags) for gguf in args.gguf]
    for peer in args.peer:
        name, _, command = peer.partition("=")
        if "{port}" not in command:
            raise SetupError(f"--peer {peer!r} must be NAME=COMMAND, with {{port}} in the command.")
        peers.append(Server(name, shlex.split(command)))
    return peers


def _llama(program: Path, gguf: Path, flags: str) -> Server:
    threads = str(usable_cores())
    command = [str(program.resolve()), "-m", str(gguf), "--port", "{port}"]
    command += ["-t", threads, "-tb", threads, *shlex.split(flags)]
    quantized = re.search(r"(?<![a-z0-9])i?q(\d)_", gguf.stem.lower())
    return Server(f"llama.cpp {gguf.stem}", command, bits=int(quantized[1]) if quantized else 16)


def _vllm(python: Path, model: str, step_tokens: int) -> Server:
    has_bf16 = not _BF16_INSTRUCTIONS.isdisjoint(Path("/proc/cpuinfo").read_text().split())
    python = python.absolute()  # not resolved, which would lead out of its environment
    command = [str(python), "-m", "vllm.entrypoints.openai.api_server", "--model", model]
    command += ["--host", "127.0.0.1", "--port", "{port}"]
    command += ["--dtype", "bfloat16" if has_bf16 else "float32"]
    command += ["--max-num-batched-tokens", str(step_tokens), "--max-num-seqs", "32"]
    environment = {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_CPU_KVCACHE_SPACE": "2",
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, sorted(os.sched_getaffinity(0)))),
    }
    if (openmp := python.parent.parent / "lib" / "libiomp5.so").is_file():
        environment["LD_PRELOAD"] = str(openmp)
    return Server(f"vLLM, {step_tokens}-token steps", command, environment=environment)
