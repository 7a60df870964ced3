"""The `openai` package, unchanged: python examples/openai_chat.py [URL]"""

import sys

from openai import OpenAI

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:30000"

with OpenAI(base_url=f"{url}/v1", api_key="unused", timeout=120) as client:
    reply = client.chat.completions.create(
        model="default",
        messages=[{"role": "user", "content": "What is the capital of France?"}],
        temperature=0,
        max_completion_tokens=32,
    )
    print(reply.choices[0].message.content)
