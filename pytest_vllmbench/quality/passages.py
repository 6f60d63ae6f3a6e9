"""The fixed texts of the drift score and the audit. Changing one makes recorded ratings of it useless."""

PROSE = (
    "The harbour town had two clocks, and they never agreed. The one on the church ran four minutes fast, so that "
    "nobody was late for a wedding; the one on the fish market ran slow, because the auctioneer liked his coffee. "
    "Visitors complained about this, but the people who lived there simply took the average. When a new ferry "
    "company printed its first timetable, the council spent most of a winter deciding which clock it referred to."
)
MIXED = """A train travels 180 km in 2 hours and 15 minutes. Its average speed is 180 / 2.25 = 80 km per hour.

def merge_sorted(left, right):
    result = []
    i = j = 0
    while i < len(left) and j < len(right):
        if left[i] <= right[j]:
            result.append(left[i])
            i += 1
        else:
            result.append(right[j])
            j += 1
    return result + left[i:] + right[j:]

Plants turn light, water and carbon dioxide into sugar and oxygen. This happens in the chloroplasts, which is why
most leaves are green. In autumn the chlorophyll breaks down, and pigments that were there all along become visible.

{"order": 1042, "status": "shipped", "items": [{"name": "kettle", "quantity": 1}], "express": false}

Le marché ouvre à sept heures, et les meilleurs fromages sont vendus avant midi. 图书馆每天早上九点开门，周一休息。"""
# Its answer repeats words with small changes, so that a drafter is often nearly right.
NEARLY_COPIED = (
    "Anna went to the market and bought apples. Ben went to the library and read a book. Carla went to the market "
    "and sold some eggs. Dan went to the river and caught a fish.\n\nWrite six more sentences of this kind, about "
    "other people who went to the same places and did other things."
)
QUESTIONS = [
    NEARLY_COPIED,
    "Explain to a child why the sea is salty.",
    "Write a Python function that counts the vowels in a word.",
    "Plan a rainy weekend for two friends.",
    "Which is heavier, a litre of ice or a litre of water? Why?",
]
OPENINGS = [
    "The",
    "import",
    "In 1",
    "My favourite",
    "def get",
    "She was",
]  # very short, and open to many sequels
RETELL = "\n\nRetell these events in your own words, at length."
NEXT_TURN = "\n\nNow tell it again from the end, in fewer words.\n\n"
