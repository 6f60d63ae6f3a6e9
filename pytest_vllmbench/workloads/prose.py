"""Seeded, varied English for prompts of any length."""

import random
import re

_WORDS = {
    "who": "baker|surveyor|ferry pilot|archivist|beekeeper|night nurse|stonemason|translator|miller|"
    "astronomer|tailor|harbour clerk|botanist|clockmaker|shepherd|printer|geologist|cook|weaver|judge",
    "place": "harbour|orchard|library|quarry|market|observatory|mill|station|valley|workshop|"
    "lighthouse|granary|courtyard|foundry|meadow|canal|chapel|vineyard|schoolhouse|pass",
    "thing": "ledger|lantern|map|ladder|kettle|compass|barrel|letter|saddle|violin|rope|mirror|"
    "basket|telescope|anchor|blanket|wheel|chisel|bell|notebook",
    "kind": "narrow|weathered|quiet|borrowed|heavy|painted|damp|crooked|ancient|plain|bright|"
    "forgotten|sturdy|fragile|crowded|distant",
    "did": "repaired|measured|carried|sold|sketched|examined|hid|polished|described|returned|"
    "ordered|lost|weighed|wrapped|borrowed|praised",
    "when": "before dawn|after the harvest|in early spring|during the storm|late that evening|"
    "on market day|at low tide|the following winter|around noon|once the snow had gone",
    "weather": "rain|fog|frost|wind|heat|hail|dust|thaw",
    "goods": "salt|timber|wool|barley|copper|paper|apples|tea|glass|coal|honey|linen",
}
_CHOICES = {slot: words.split("|") for slot, words in _WORDS.items()}
_SHAPES = [
    "The {who} {did} a {thing} near the {kind} {place} {when}.",
    "Nobody at the {place} could say why the price of {goods} had risen {when}.",
    "When the {weather} eased, a {who} walked to the {place} and {did} the {thing}.",
    "It was the {who}, not the {who}, who first noticed the {kind} {thing}.",
    "Carts of {goods} stood outside the {place} while the {who} argued about the toll.",
    "According to one {who}, the {place} had been {kind} long before the road was built.",
    "Children liked the {kind} {thing}, although their parents thought it a waste of {goods}.",
    "A dispute over {goods} kept the {who} away from the {place} until the {weather} had passed.",
    "Visitors often asked about the {thing}, which a {who} had {did} {when}.",
    "If the {weather} lasted, the {who} would have to trade {goods} for {goods}.",
    "Between the {place} and the {place} ran a {kind} path that few people used.",
    "Years later, the {who} still remembered how the {weather} had ruined the {goods}.",
    "Because the {thing} was so {kind}, two neighbours {did} it together.",
    "News reached the {place} {when} that a {who} was looking for work.",
    "The council wanted a new {place}, but money was short and {goods} came first.",
    "Inside the {kind} {place}, the smell of {goods} hung over every {thing}.",
    "Her brother, a {who}, {did} the {thing} and never spoke of it again.",
    "What the {who} wanted most was a {thing} that could stand the {weather}.",
    "Trade in {goods} slowed {when}, so the {place} closed its doors early.",
    "Some blamed the {weather}; others pointed at the {who} and the {kind} {thing}.",
]
_SLOT = re.compile(r"\{(\w+)\}")


def sentences(seed: str, count: int) -> list[str]:
    """The same seed gives the same start, whatever the count."""
    rng = random.Random(seed)
    return [_SLOT.sub(lambda slot: rng.choice(_CHOICES[slot[1]]), rng.choice(_SHAPES)) for _ in range(count)]


def words(seed: str, count: int, source: str = "") -> list[str]:
    """At least `count` words: from a seeded place in `source`, or else made up."""
    if pool := source.split():
        start = random.Random(seed).randrange(len(pool))
        return [pool[(start + step) % len(pool)] for step in range(count)]
    return " ".join(sentences(seed, count // 9 + 1)).split()
