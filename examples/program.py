"""Branches that share one prompt's KV: python examples/program.py [HOST:PORT]"""

import sys

import kvrelay
from kvrelay import assistant, gen, select, system, user

STORY = (
    "Ada keeps the lighthouse on a small island. She is 52 years old, and her only company is a "
    "cat. Every evening she climbs the stairs, lights the lamp, and watches the boats come home."
)


@kvrelay.function
def read(s: kvrelay.ProgramState, story: str) -> None:
    s += system("Answer questions about this story.\n" + story)
    pet, age = s.fork(2)
    pet += user("What pet does Ada have?")
    pet += assistant("Ada has a " + select("pet", ["dog", "cat", "parrot"]) + ".")
    age += user("How old is Ada?")
    age += assistant("Ada is " + gen("age", regex=r"[0-9]{1,3} years") + " old.")
    s["pet"], s["age"] = pet["pet"], age["age"]  # the first read runs both branches at once

    s += user("Where does Ada live?")
    s += assistant(gen("home", max_new_tokens=16, stop="."))


with kvrelay.Client(sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:30001") as client:
    state = read.run(STORY, backend=client, temperature=0)

for name, value in state.variables().items():
    print(f"{name}: {value}")
counts = state.get_meta_info("home")
print(
    f"{counts['cached_tokens']} of the last prompt's {counts['prompt_tokens']} tokens were cached"
)
