"""Retrieval tasks, made from a seed. All but the single needle follow RULER (Hsieh et al., 2024)."""

import random
import string
from bisect import bisect_right
from collections.abc import Callable
from typing import Any, NamedTuple

_ADJECTIVES = ["amber", "quiet", "narrow", "golden", "distant", "wooden", "silver", "gentle", "ancient", "hollow"]
_THINGS = ["harbor", "falcon", "lantern", "orchard", "bridge", "meadow", "violin", "castle", "garden", "river"]
_PEOPLE = ["baker", "sailor", "teacher", "farmer", "painter", "doctor", "tailor", "miller"]
_DOINGS = ["walked to", "cleaned", "talked about", "looked for", "painted", "returned to", "repaired", "visited"]
_PLACES = ["market", "kitchen", "old mill", "school", "barn", "town hall", "station", "library"]
_TIMES = ["in the morning", "after lunch", "before dark", "on Sunday", "in the rain", "last winter"]
# Of a prompt: any cache may still hold these exact.
_LATEST_TOKENS = 256


class Puzzle(NamedTuple):
    facts: list[str]  # the first goes at the depth asked for
    question: str
    lead: str  # how the answer begins
    answers: list[str]
    ordered: bool = False  # whether the other facts must follow the first, in order


class Sample(NamedTuple):
    tokens: list[int]
    question_start: int
    answers: list[str]


def _numbers_puzzle(rng: random.Random, keys: int, values: int, asked: int) -> Puzzle:
    names = [f"{a} {b}" for a, b in zip(rng.sample(_ADJECTIVES, keys), rng.sample(_THINGS, keys), strict=True)]
    pairs = [(name, str(rng.randrange(100_000, 1_000_000))) for name in names for _ in range(values)]
    facts = [f"The secret number of the {name} is {number}." for name, number in pairs]
    subject, answers = " and the ".join(names[:asked]), [number for _, number in pairs[: asked * values]]
    if len(answers) == 1:
        return Puzzle(
            facts, f"What is the secret number of the {subject}?", f"The secret number of the {subject} is", answers
        )
    return Puzzle(
        facts, f"What are all the secret numbers of the {subject}?", f"The secret numbers of the {subject} are", answers
    )


def _variables_puzzle(rng: random.Random) -> Puzzle:
    names = ["".join(rng.choices(string.ascii_uppercase, k=5)) for _ in range(4)]
    value = str(rng.randrange(10_000, 100_000))
    facts = [
        f"VAR {name} = {source}." for name, source in zip(names, [value, *(f"VAR {n}" for n in names)], strict=False)
    ]
    return Puzzle(
        facts, f"Which variables have the value {value}?", f"The four variables with the value {value} are", names, True
    )


TASKS: dict[str, Callable[[random.Random], Puzzle]] = {
    "single": lambda rng: _numbers_puzzle(rng, keys=1, values=1, asked=1),
    "multi-key": lambda rng: _numbers_puzzle(rng, keys=4, values=1, asked=1),
    "multi-value": lambda rng: _numbers_puzzle(rng, keys=1, values=3, asked=1),
    "multi-query": lambda rng: _numbers_puzzle(rng, keys=4, values=1, asked=2),
    "variable-tracking": _variables_puzzle,
}


def _render(tokenizer: Any, sentences: list[str], puzzle: Puzzle) -> tuple[list[int], int]:
    """The prompt's tokens, and where in them the question starts."""
    request = f"Read this text and remember its facts.\n\n{' '.join(sentences)}\n\n{puzzle.question}"
    if is_chat := bool(tokenizer.chat_template):
        messages = [{"role": "user", "content": request}]
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True) + puzzle.lead
    else:
        text = f"{request}\n{puzzle.lead}"
    encoded = tokenizer(text, add_special_tokens=not is_chat, verbose=False)
    return encoded.input_ids, encoded.char_to_token(text.rindex(puzzle.question))


def make_sample(tokenizer: Any, task: str, tokens: int, depth: float, seed: str) -> Sample:
    """A prompt of at most `tokens` tokens, and within a sentence of it. Depth 0 is the haystack's start."""
    rng = random.Random(seed)
    puzzle = TASKS[task](rng)
    others = [rng.uniform(depth if puzzle.ordered else 0, 1) for _ in puzzle.facts[1:]]
    depths = [depth, *(sorted(others) if puzzle.ordered else others)]
    parts = (_PEOPLE, _DOINGS, _PLACES, _TIMES)
    filler = ["The {} {} the {} {}.".format(*map(rng.choice, parts)) for _ in range(tokens // 6)]

    def build(count: int) -> tuple[list[int], int]:
        placed = [(i + 0.5, sentence) for i, sentence in enumerate(filler[:count])]
        placed += [(at * count, fact) for at, fact in zip(depths, puzzle.facts, strict=True)]
        return _render(tokenizer, [sentence for _, sentence in sorted(placed, key=lambda pair: pair[0])], puzzle)

    count = bisect_right(range(len(filler) + 1), tokens, key=lambda count: len(build(count)[0])) - 1
    if count < 0:
        raise ValueError(f"{tokens} tokens leave no room for the {task} task: choose a longer context")
    return Sample(*build(count), puzzle.answers)


def with_questions(tokenizer: Any, window: list[int], prefill: int, seed: int) -> tuple[list[int], list[bool]]:
    """A text with numbers hidden in its first `prefill` tokens, and asked for in the rest; and which tokens answer.

    Each is asked for once, so that its only earlier copy is in the prompt, well before its end.
    """
    rng, room = random.Random(seed), len(window) - prefill
    names = [f"{adjective} {thing}" for adjective in _ADJECTIVES for thing in _THINGS]
    facts, questions, is_answer = list[list[int]](), list[int](), list[bool]()
    for name in rng.sample(names, len(names)):
        parts = (f"\nThe secret number of the {name} is", f" {rng.randrange(10**6, 10**7)}", ".\n")
        lead, answer, end = tokenizer(list(parts), add_special_tokens=False).input_ids
        facts.append(lead + answer + end)
        questions += lead + answer + end[:1]
        is_answer += [False] * len(lead) + [True] * len(answer) + [False]
        if len(questions) >= room:
            break
    gap = (prefill - _LATEST_TOKENS - sum(map(len, facts))) // len(facts)
    if gap < 1 or len(questions) < room or not any(is_answer[1:room]):
        raise ValueError(f"{prefill} tokens of prompt and {room} after it do not suit --retrieval: try the defaults")
    prompt = list[int]()
    for index, fact in enumerate(rng.sample(facts, len(facts))):
        prompt += window[index * gap : (index + 1) * gap] + fact
    prompt = (prompt + window[len(facts) * gap :])[:prefill]
    return prompt + questions[:room], [False] * prefill + is_answer[:room]
