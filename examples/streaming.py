"""An answer, printed as it arrives: python examples/streaming.py [HOST:PORT]"""

import sys

import kvrelay

target = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:30001"
messages = [{"role": "user", "content": "What is the capital of Italy?"}]

with kvrelay.Client(target) as client:
    for part in client.stream(messages, temperature=0, max_new_tokens=32):
        print(part.text, end="", flush=True)
        if part.finish_reason:
            print(f"\n[{part.usage.completion_tokens} tokens from {part.route.decode_worker}]")
