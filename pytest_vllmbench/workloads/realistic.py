"""Prompts like real use. Speculation does very differently on each class."""

from ..records.raw import Prompt

CLASSES = {
    "prose": [
        "Write a short story about a lighthouse keeper who finds that the lamp has been lighting itself.",
        "Explain to a curious teenager why bread rises, and what happens to the dough in the oven.",
    ],
    "code": [
        "Write a Python function merge_intervals(intervals) that merges overlapping intervals. "
        "Add a docstring and three tests.",
        "Add type hints and a docstring to this function, and show the whole result:\n\n"
        "def count_words(path):\n    counts = {}\n    with open(path) as file:\n        for line in file:\n"
        "            for word in line.split():\n                counts[word] = counts.get(word, 0) + 1\n"
        "    return counts",
    ],
    "maths": [
        "A tank holds 240 litres. One pipe fills it in 6 hours, and a drain empties it in 10 hours. "
        "With both open, how long does the empty tank take to fill? Work step by step.",
        "Prove by induction that the sum of the first n odd numbers is n squared.",
    ],
    "json": [
        "Turn this order into JSON with the keys customer, city and items, where each item has a name, a "
        "quantity and a price: Harbour Cafe in Leeds ordered 3 bags of coffee beans at 14.50, 12 cartons "
        "of oat milk at 1.80 and 2 boxes of paper cups at 9.00.",
        "Write a JSON configuration for a web service, with sections for the server, the database, "
        "logging and rate limits.",
    ],
    "summary": [
        "Summarise this report in one paragraph, then list the open problems.\n\n"
        "The town replaced its water main in April, after two winters of burst pipes. The work was planned "
        "for six weeks and took eleven, because the old maps put the gas line on the wrong side of the "
        "street. Shops on the high street lost about a fifth of their trade while it was closed. Water "
        "pressure is now steady, and leaks have fallen by two thirds. The council has not decided who will "
        "pay for the delay, and the side streets still have their original pipes.",
        "Turn these meeting notes into a short email for a colleague who was away.\n\n"
        "The release moves from Tuesday to Friday. The import bug only affects files saved on Windows; a fix "
        "is in review. Support wants a clearer message when a payment fails. The database upgrade is put off "
        "until the load test has been repeated. Two people are on leave next week, so no new features start.",
    ],
    "multilingual": [
        "Explique en français comment préparer une soupe de légumes, étape par étape.",
        "请用中文介绍一下茶叶从采摘到冲泡的过程。",
    ],
}
_MORE_CHAT = [
    "Plan a three-day walking trip for two people on a small budget, with what to pack.",
    "Compare optimistic and pessimistic locking in databases, and say when each is the better choice.",
]
FOLLOW_UPS = [
    "Give one concrete example of that.",
    "What could go wrong, and why?",
    "Now explain it to a beginner.",
    "Which part matters most?",
    "Sum up our conversation.",
]
CHAT_COHORTS: dict[str, dict[str, float]] = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 1.0, "top_p": 0.95, "top_k": 20, "presence_penalty": 0},
}


def class_prompts(per_class: int) -> list[Prompt]:
    return [Prompt.of(text, name) for name, texts in CLASSES.items() for text in texts[:per_class]]


def chat_prompts() -> list[Prompt]:
    """Eight prompts for the chat-c1-v1 method. They are ours, not that lab's."""
    return class_prompts(1) + [Prompt.of(text, "prose") for text in _MORE_CHAT]
