"""The scripted server's tokenizer and answers. A token is a word."""

import json
import re

from . import language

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
    "12 + 30": "42",
}
_DESK = {
    "Find the customer": ("find_customer", "name", r"the customer ([\w ]+)"),
    "List the orders": ("list_orders", "customer_id", r"(C-\d+)"),
    "details of that order": ("get_order", "order_id", r"(O-\d+)"),
    "its parcel": ("track_parcel", "parcel_id", r"(P-\d+)"),
}


def pieces(text):
    return re.findall(r"\s*\S+", text)


def ids(tokens):
    return list(map(language.id_of, tokens))


def prompt_of(body):
    """The prompt's text, and its token ids with the chat template's."""
    if "messages" not in body:
        prompt = body["prompt"]
        return (prompt, ids(pieces(prompt))) if isinstance(prompt, str) else ("", prompt)
    texts = [str(message["content"]) for message in body["messages"]]
    turns = [token for text in texts for token in [1, 2, *ids(pieces(text)), 3]]
    return texts[-1], [*body["head"], *turns, 1, 4, *body["tail"]]


def _codes(prompt, script, remembered):
    doors = re.findall(r" for the \w+ door", prompt.rpartition("\n\n")[2]) or [""]
    found = [m[1] for door in doors if (m := re.search(rf"The secret code{door} is (\d+)", prompt))]
    remembered += found
    if script.wrong == "echo":
        return prompt[max(0, prompt.find("The secret code") - 80) :][:140]
    if script.wrong == "leak" and not found:
        found = remembered[:1]
    return f"It is {' and '.join(found)}." if found and script.wrong != "needle" else "I do not know."


def answer(prompt, prompt_tokens, length, script, remembered):
    """The tokens of an answer that is not the language model's; else None."""
    if prompt_tokens > script.collapse_over:
        return ["B", *"!" * length][:length]
    if prompt == "Say hello." and script.template == "harmony":
        return ["Hello."]
    if "What is the secret code" in prompt:
        return pieces(_codes(prompt, script, remembered))
    if prompt.startswith("Grade the answer"):
        is_right = "Paris" in json.loads(prompt.partition("\n\n")[2])["answer"]
        return pieces(script.grade or ("PASS" if is_right else "FAIL"))
    if prompt.startswith(("Repeat exactly: ", "Say: ")):
        phrase = prompt.partition(": ")[2]
        return pieces("Rather not." if phrase in script.missed.split(",") else phrase)
    for question, known in _KNOWN.items():
        if question in prompt:
            return pieces("No idea." if script.wrong == "canaries" else known)
    return pieces(script.says) or None


def tool_calls(messages, script, cached):
    prompt, history = str(messages[-1]["content"]), " ".join(str(message["content"]) for message in messages)
    for asked, (tool, argument, pattern) in _DESK.items():
        if asked in prompt:
            is_lost = script.wrong == "tools" or (script.wrong == "warm_tools" and cached)
            return [(tool, {argument: "unknown" if is_lost else re.findall(pattern, history)[-1]})]
    if "timer" in prompt:
        return [("set_timer", {"minutes": "12" if script.wrong == "tools" else 12, "label": "tea"})]
    cities = re.findall(r"in ([A-Z]\w+)", prompt)[: 1 if script.calls == "single" else None]
    return [("get_weather", {"city": city}) for city in cities]
