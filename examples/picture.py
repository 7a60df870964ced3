"""Two questions about a picture: python examples/picture.py [HOST:PORT] [FILE or URL]

The server needs a vision model: kvrelay serve --model HuggingFaceTB/SmolVLM-256M-Instruct
"""

import sys

from PIL import Image, ImageDraw

import kvrelay

target = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:30001"
drawing = Image.new("RGB", (512, 512), "white")
ImageDraw.Draw(drawing).ellipse((96, 96, 416, 416), fill="red")
picture = sys.argv[2] if len(sys.argv) > 2 else drawing


@kvrelay.function
def ask(s: kvrelay.ProgramState, question: str) -> None:
    s += kvrelay.user(kvrelay.image(picture) + question)
    s += kvrelay.assistant(kvrelay.gen("answer", max_new_tokens=32, temperature=0))


with kvrelay.Client(target) as client:
    for question in ("What is in the picture?", "What is its main colour?"):
        state = ask.run(question, backend=client)
        counts = state.get_meta_info("answer")
        print(state["answer"].strip())
        print(f"[{counts['cached_tokens']} of {counts['prompt_tokens']} prompt tokens were cached]")
