"""The two paths of the scripted model, and the faults that can be planted in each."""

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
            rating = _rating(state + is_corrupt, script, rng)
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


def _rating(state, script, rng):
    if script.lossy or script.noise:
        return language.logprobs(_noisy(language.logits(state, script), script, rng))
    return language.true_rating(state, script)


def is_struck(engine, prompt_ids, cached):
    return {
        "always": True,
        "short": len(prompt_ids) < 4,
        "crowd": engine.running > CROWD,
        "beside": engine.long_prompts > 0 and len(prompt_ids) < LONG,
        "deep": len(prompt_ids) > DEEP,
        "cached": cached > 0,
        "late": engine.served > LATE,
    }.get(engine.script.state_fault, False)


def decode(prompt_ids, body, script, rng, is_damaged):
    """Each token with its raw logprobs, without end. `is_damaged` is asked anew for each."""
    state, fault = language.state_after(prompt_ids), script.sampler_fault
    temperature = body.get("temperature", 1) * {"hot": 1.4, "cool": 0.7, "greedy": 0}.get(fault, 1)
    top_k, first = -1 if fault == "no_top_k" else body.get("top_k", -1), True
    while True:
        if is_damaged():
            logits = _noisy(language.logits(state, script), script, rng)
            rating = language.logprobs(language.shaken(logits, script.damage, rng))
        else:
            rating = _rating(state, script, rng)
        token = language.draw(rating, temperature, top_k, rng)
        if fault == "lenient" and not first and rng.random() < 0.1:
            token = list(rating)[1]
        yield token, rating
        state, first = language.state_after([token], state), False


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
