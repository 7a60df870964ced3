"""A cluster that starts and stops with the program: python examples/engine.py [MODEL]"""

import sys

import kvrelay

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"

# The keywords are the flags of `kvrelay serve`.
with kvrelay.Engine(model, prefill=0, max_total_tokens=4096) as engine:
    print("Workers:", ", ".join(worker.role for worker in engine.workers()))
    for answer in engine.sample("I", n=2, max_new_tokens=16, seed=1):
        print(f"{answer.index}: {answer.text!r}")
