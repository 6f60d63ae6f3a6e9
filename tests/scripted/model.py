"""The scripted server's tokenizer and answers. A token is a word."""

import json
import random
import re
import zlib

_WORDS = (
    "river stone light market garden window letter winter harbour music bread forest "
    "candle bridge meadow copper valley ladder island thunder paper orchard engine signal"
)
_KNOWN = {
    "2 + 2": "4",
    "7 * 8": "56",
    "9 * 6 - 4": "50",
    "Oslo is in": '{"city": "Oslo", "country": "Norway"}',
    "kite is green": '{"item": "kite", "colour": "green"}',
    "river as JSON": '{"name": "Nile", "navigable": true}',
    "loved this film": '{"sentiment": "positive"}',
    "primary colours": '{"colours": ["red", "blue"]}',
    "capital of France": "Paris",
}


def pieces(text):
    return re.findall(r"\s*\S+", text)


def ids(tokens):
    return [zlib.crc32(token.strip().encode()) % 50_000 for token in tokens]


def prompt_of(body):
    """The prompt's text, and its token ids with the chat template's."""
    if "messages" not in body:
        prompt = body["prompt"]
        return (prompt, ids(pieces(prompt))) if isinstance(prompt, str) else ("", prompt)
    texts = [str(message["content"]) for message in body["messages"]]
    return texts[-1], [token for text in texts for token in [1, 2, *ids(pieces(text)), 3]] + [1, 4]


def _codes(prompt, script, remembered):
    doors = re.findall(r" for the \w+ door", prompt.rpartition("\n\n")[2]) or [""]
    found = [m[1] for door in doors if (m := re.search(rf"The secret code{door} is (\d+)", prompt))]
    remembered += found
    if script.wrong == "echo":
        return prompt[max(0, prompt.find("The secret code") - 80) :][:140]
    if script.wrong == "leak" and not found:
        found = remembered[:1]
    return f"It is {' and '.join(found)}." if found and script.wrong != "needle" else "I do not know."


def answer(prompt, prompt_tokens, length, script, seed, remembered):
    """The answer's tokens; there are `length` of them where it has no natural end."""
    if prompt_tokens > script.collapse_over:
        return ["B", *"!" * length][:length]
    if "What is the secret code" in prompt:
        return pieces(_codes(prompt, script, remembered))
    if prompt.startswith("Grade the answer"):
        return ["PASS" if "Paris" in json.loads(prompt.partition("\n\n")[2])["answer"] else "FAIL"]
    if prompt.startswith(("Repeat exactly: ", "Say: ")):
        phrase = prompt.partition(": ")[2]
        return pieces("Rather not." if phrase in script.missed.split(",") else phrase)
    for question, known in _KNOWN.items():
        if question in prompt:
            return pieces("No idea." if script.wrong == "canaries" else known)
    rng, words = random.Random(f"{seed}:{prompt}"), _WORDS.split()
    return [f" {rng.choice(words)}" for _ in range(length)]


def tool_calls(prompt, script):
    if "timer" in prompt:
        return [("set_timer", {"minutes": "12" if script.wrong == "tools" else 12, "label": "tea"})]
    return [("get_weather", {"city": city}) for city in re.findall(r"in ([A-Z]\w+)", prompt)]


def prompt_logprobs(tokens, script):
    """Each token is the most likely one in its place, until `logprob_shift` puts it under its rival."""
    return [None] + [
        {
            str(token): {"logprob": -0.5 - token % 7 / 10 - script.logprob_shift, "rank": 1},
            str(token + 1): {"logprob": -1.5, "rank": 2},
        }
        for token in tokens[1:]
    ]
