"""The two paths of the scripted model, and the faults that can be planted in each."""

import functools
import json
import random

from . import language

GRAPH_SIZE = 512  # up to which MTP on the V1 runner corrupts prompt logprobs
CROWD, DEEP, LATE, LONG = 12, 3000, 80, 1000


def prefill(tokens, count, script, rng):
    found, state = [None], language.state_after(tokens[:1])
    is_corrupt = script.scoring == "corrupt" and len(tokens) <= GRAPH_SIZE
    for token in tokens[1:]:
        if script.believes and language.TEXTS.get(token, "").strip() in script.says.split():
            rating = language.logprobs(
                _noisy(language.logits(state + is_corrupt, script) | {token: 1.0}, script, rng)
            )
        else:
            rating = rating_at(state + is_corrupt, script, rng)
        ranks = dict(zip(rating, range(1, 1000), strict=False))
        found.append(
            {
                str(other): {"logprob": value, "rank": ranks.get(other, 1000), "decoded_token": "x"}
                for other, value in language.listed(rating, count, token).items()
            }
        )
        state = language.state_after([token], state)
    return found


def _noisy(logits, script, rng):
    return language.shaken(logits, script.noise, rng) if script.noise else logits


def rating_at(state, script, rng):
    if script.lossy or script.noise:
        return language.logprobs(_noisy(language.logits(state, script), script, rng))
    return language.true_rating(state, script)


def is_struck(engine, prompt_ids, cached, row):
    return {
        "always": True,
        "short": len(prompt_ids) < 4,
        "crowd": engine.running > CROWD,
        "row": engine.running > CROWD and row == engine.script.bad_row,
        "beside": engine.long_prompts > 0 and len(prompt_ids) < LONG,
        "deep": len(prompt_ids) > DEEP,
        "cached": cached > 0,
        "late": engine.served > LATE,
    }.get(engine.script.state_fault, False)


@functools.lru_cache(maxsize=20_000)  # the rows of a batch share most of their contexts
def _offsets(seed, deviation, tokens):
    return language.shaken(dict.fromkeys(tokens, 0.0), deviation, random.Random(seed))


def _decode_logits(state, script, is_first, reads_cache):
    logits = language.logits(state, script)
    gaps = {"kernel": script.gap * (not is_first), f"cache {is_first}": script.cache_gap * reads_cache}
    for name, deviation in gaps.items():
        if deviation:
            offsets = _offsets(f"{name}:{script.noise_seed}:{state}", deviation, tuple(logits))
            logits = {token: value + offsets[token] for token, value in logits.items()}
    return logits


def _penalty(body, flags):
    """A request that states none gets the server's own, as in to_sampling_params."""
    defaults = json.loads(flags.get("override-generation-config", "{}"))
    return sum(body.get(name, defaults.get(name, 0)) for name in ("presence_penalty", "frequency_penalty"))


def decode(prompt_ids, body, engine, rng, cached, row):
    """Each token with its raw logprobs, without end."""
    script, state = engine.script, language.state_after(prompt_ids)
    fault, penalty, said = script.sampler_fault, _penalty(body, engine.flags), set()
    temperature = body.get("temperature", 1) * {"hot": 1.4, "cool": 0.7, "greedy": 0}.get(fault, 1)
    top_k = -1 if fault == "no_top_k" else body.get("top_k", -1)
    while True:
        is_damaged = is_struck(engine, prompt_ids, cached, row)
        if is_damaged or script.gap or script.cache_gap:
            logits = _noisy(_decode_logits(state, script, not said, bool(said or cached)), script, rng)
            rating = language.logprobs(language.shaken(logits, script.damage, rng) if is_damaged else logits)
        else:
            rating = rating_at(state, script, rng)
        drawn_by = rating
        if penalty:
            drawn_by = language.logprobs({t: value - penalty * (t in said) for t, value in rating.items()})
        token = language.draw(drawn_by, temperature, top_k, rng)
        if fault == "lenient" and said and rng.random() < 0.1:
            token = list(rating)[1]
        yield token, dict.fromkeys(rating, 0.0) if script.zero_logprobs else rating
        state = language.state_after([token], state)
        said.add(token)


def free_text(prompt_ids, length, script, seed, rng):
    """Greedy whatever the request asks. Any seed but the usual one is a decoder that has gone its own way."""
    state, found = language.state_after(prompt_ids), []
    for place in range(length):
        if seed != "usual":
            ranking = list(
                language.logprobs(language.logits(state, script))
                if script.lossy
                else language.true_rating(state, script)
            )
            token = ranking[
                1 if seed == "flipped" else 1 + language.state_after([language.id_of(f"{seed}{place}")]) % 4
            ]
        elif script.lossy or script.noise:
            token = next(iter(language.logprobs(_noisy(language.logits(state, script), script, rng))))
        else:
            token = language.best(state)
        found.append(language.TEXTS[token])
        state = language.state_after([token], state)
    return found
