"""Prompts that share nothing with the default inputs of a port.

They are passages of Python's own documentation and source, and model-written sentences that are
put together at random, under the task prefixes that T5 knows.
"""

import inspect
import random
import statistics
from pydoc_data.topics import topics

TASKS = (
    "",
    "",
    "summarize: ",
    "translate English to German: ",
    "translate English to French: ",
    "Is this review positive or negative? ",
    "Answer the question. What is this about? ",
)
WHO = "We", "My neighbour", "The night porter", "Two of the students", "Nobody", "Dr Okafor"
DID = "walked along", "painted", "argued about", "slept beside", "measured", "never found"
WHAT = "the river", "a broken bicycle", "the 7:45 ferry", "her aunt's orchard", "1,208 stamps"
WHEN = "until it began to rain.", "last winter.", "and then went home!", "- but why?", "for $3.50."
OTHERS = (
    "Der Zug nach Basel fällt heute leider aus.",
    "¿Cuántas manzanas quedan si me como tres?",
    "Завтра мы поедем к морю.",
    "明日の会議は三時からです。",
    "no no no no no no no no no no no no",
    "17 * 23 = 391; 391 / 4 = 97.75",
)


def prompts(count, seed=0):
    draw = random.Random(seed)
    prose = " ".join(topics[name] for name in sorted(topics)).split()
    code = inspect.getsource(statistics).splitlines()

    def sentences():
        parts = WHO, DID, WHAT, WHEN
        return " ".join(draw.choice(part) for _ in range(draw.randint(1, 3)) for part in parts)

    def passage():
        start = draw.randrange(len(prose) - 300)
        return " ".join(prose[start : start + int(6 * 45 ** draw.random())])

    def program():
        start = draw.randrange(len(code) - 20)
        return "\n".join(code[start : start + draw.randint(3, 15)]) + "\npass"

    def other():
        return f"{draw.choice(OTHERS)} {sentences()}"

    kinds = sentences, passage, sentences, passage, program, other
    return [draw.choice(TASKS) + kinds[n % len(kinds)]() for n in range(count)]
