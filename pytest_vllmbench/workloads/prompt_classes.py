"""Eight prompts in each of six classes. Baselines hold their digest, so add to the ends and change none."""

import random

from . import prose

_STOCK_CLASS = """class Stock:
    def __init__(self):
        self.items = {}

    def add(self, name, qty):
        self.items[name] = self.items.get(name, 0) + qty

    def take(self, name, qty):
        if self.items.get(name, 0) < qty:
            raise ValueError("not enough " + name)
        self.items[name] -= qty

    def total(self):
        return sum(qty for qty in self.items.values())"""
_LOAD_USERS = """function loadUser(id, done) {
  fetch("/api/users/" + id).then(function (response) {
    if (!response.ok) { throw new Error("status " + response.status); }
    return response.json();
  }).then(function (user) {
    done(null, user);
  }).catch(function (error) {
    done(error);
  });
}"""
_SEARCH = """int find(const int *values, int count, int wanted) {
    int low = 0, high = count;
    while (low < high) {
        int middle = (low + high) / 2;
        if (values[middle] == wanted) return middle;
        if (values[middle] < wanted) low = middle;
        else high = middle;
    }
    return -1;
}"""
_TABLES = [
    "customer",
    "invoice",
    "parcel",
    "depot",
    "driver",
    "route",
    "refund",
    "supplier",
    "product",
    "shelf",
]


def _module() -> str:
    return "\n\n".join(
        f"def get_{name}(db, {name}_id):\n"
        f'    row = db.execute("SELECT * FROM {name}s WHERE id = %s" % {name}_id).fetchone()\n'
        f'    if row is None:\n        raise KeyError("no {name} " + str({name}_id))\n    return dict(row)\n\n'
        f"def delete_{name}(db, {name}_id):\n"
        f'    db.execute("DELETE FROM {name}s WHERE id = %s" % {name}_id)\n    db.commit()'
        for name in _TABLES
    )


def _readings() -> str:
    rng = random.Random("readings")
    rows = (
        f"{hour // 24 + 1},{hour % 24},{rng.choice(['north', 'south', 'roof'])},{rng.uniform(4, 29):.1f},{rng.randint(30, 95)}"
        for hour in range(60)
    )
    return "\n".join(["day,hour,sensor,celsius,humidity", *rows])


def _chronicle(seed: str) -> str:
    return " ".join(prose.sentences(seed, 70))


CLASSES = {
    "prose": [
        "Write a short story about a lighthouse keeper who finds that the lamp has been lighting itself.",
        "Explain to a curious teenager why bread rises, and what happens to the dough in the oven.",
        "Write a polite but firm letter to a landlord about a heater that has been broken for three weeks.",
        "Describe a night market in the rain, for the opening page of a novel.",
        "Argue for and then against a four-day working week, and say which case is stronger.",
        "I feel nervous before every talk that I give. What can I do in the week before the next one?",
        "Write a dialogue in which a grandmother teaches a child to play chess.",
        "Why did the printing press change Europe so quickly? Answer as a historian would.",
    ],
    "code": [
        "Write a Python function merge_intervals(intervals) that merges overlapping intervals. "
        "Add a docstring and three tests.",
        "Add type hints and a docstring to this function, and show the whole result:\n\n"
        "def count_words(path):\n    counts = {}\n    with open(path) as file:\n        for line in file:\n"
        "            for word in line.split():\n                counts[word] = counts.get(word, 0) + 1\n"
        "    return counts",
        f"Rename qty to quantity everywhere, and show the whole class:\n\n{_STOCK_CLASS}",
        f"Rewrite this with async and await, and keep what it does:\n\n{_LOAD_USERS}",
        f"This sometimes never returns. Show the corrected function, then explain the bug:\n\n{_SEARCH}",
        "Write a SQL query for each customer's three largest orders of last year, and explain it.",
        "Write a Rust function that reads a file of key=value lines into a map, with proper errors.",
        f"Make every query in this module use parameters, and show the whole module:\n\n{_module()}",
    ],
    "maths": [
        "A tank holds 240 litres. One pipe fills it in 6 hours, and a drain empties it in 10 hours. "
        "With both open, how long does the empty tank take to fill? Work step by step.",
        "Prove by induction that the sum of the first n odd numbers is n squared.",
        "Two fair dice are thrown. Given that one shows a six, how likely is a sum of at least ten? Explain.",
        "Find the turning points of x^3 - 6x^2 + 9x + 1, and say what kind each is.",
        "A loan of 12,000 costs 6% a year, and 2,500 is repaid each year. Show the balance year by year.",
        "Solve step by step: 2x + y - z = 3, x - y + 2z = 5, 3x + 2y + z = 10.",
        "Explain why the square root of two cannot be a fraction.",
        "In how many ways can eight people sit at a round table if two of them refuse to be neighbours? Explain.",
    ],
    "json": [
        "Turn this order into JSON with the keys customer, city and items, where each item has a name, a "
        "quantity and a price: Harbour Cafe in Leeds ordered 3 bags of coffee beans at 14.50, 12 cartons "
        "of oat milk at 1.80 and 2 boxes of paper cups at 9.00.",
        "Write a JSON configuration for a web service, with sections for the server, the database, "
        "logging and rate limits.",
        "Give a JSON list of six made-up board games, each with a title, a year, its players and three tags.",
        "Write a JSON Schema for a library loan, with a borrower, a list of books and a due date.",
        "Write the OpenAPI description, in JSON, of a route that creates a calendar event.",
        "Give a recipe for lentil soup as JSON, with ingredients that have an amount and a unit, and steps.",
        "Give the eight planets as JSON, each with its order from the sun, its kind and one notable fact.",
        f"Turn this CSV into a JSON list of objects:\n\n{_readings()}",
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
        "Correct the spelling and grammar, and show the whole text.\n\n"
        "Last weak our team have visited the new warehouse. Their was less shelfs then we expected, and the "
        "loading dock dont have a roof yet. The manager sayed that it will be finish by june. We recomend to "
        "wait with the move untill the fire inspecter have signed, and to order the scanners allready now.",
        "Write a review of this incident, with a timeline, a cause and three actions.\n\n"
        "09:02 a new index is built on the orders table. 09:10 checkout slows down. 09:14 the first alert. "
        "09:31 the build is cancelled. 09:35 checkout recovers. 11:00 the build succeeds on a replica.",
        "Rewrite this in plain words for a customer, and list what they must do.\n\n"
        "The insured shall notify the insurer in writing of any occurrence likely to give rise to a claim "
        "within thirty days thereof, and shall furnish such particulars and evidence as may reasonably be "
        "required, failing which the insurer may decline indemnity to the extent that it has been prejudiced.",
        "Compare these two offers in a table, and advise me.\n\n"
        "The first flat costs 950 a month with heating, is 25 minutes from work and has no lift. The second "
        "costs 820 without heating, is 50 minutes away, and has a garden and a lease of at least two years.",
        f"{_chronicle('town')}\n\nSummarise this chronicle in ten points.",
        f"{_chronicle('trade')}\n\nWhich goods does this text mention, and what does it say about each?",
    ],
    "multilingual": [
        "Explique en français comment préparer une soupe de légumes, étape par étape.",
        "请用中文介绍一下茶叶从采摘到冲泡的过程。",
        "Erkläre auf Deutsch, wie eine Wärmepumpe funktioniert und wann sie sich lohnt.",
        "Escribe en español una guía para pasar un fin de semana en la montaña con niños.",
        "日本語で、初めて自転車を買う人へのアドバイスを書いてください。",
        "Объясни по-русски, почему сменяются времена года.",
        "हिंदी में समझाइए कि मानसून कैसे बनता है।",
        "Translate into Italian, then into Portuguese: The museum opens at ten, except on Mondays. Children "
        "come in free, and the guided tour of the old harbour starts at the main door every second hour.",
    ],
}
