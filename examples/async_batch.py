"""Several prompts at once, from asyncio: python examples/async_batch.py [HOST:PORT]"""

import asyncio
import sys

import kvrelay


async def main(target: str) -> None:
    prompts = [f"The capital of {country} is" for country in ("France", "Japan")]
    async with kvrelay.AsyncClient(target) as client:
        answers = await client.generate_batch(prompts, temperature=0, max_new_tokens=8, stop=".")
    for prompt, answer in zip(prompts, answers, strict=True):
        print(prompt + answer.text)


asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:30001"))
