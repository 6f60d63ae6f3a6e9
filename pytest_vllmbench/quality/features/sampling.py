"""The fields that change which token is chosen. Most are held against the server's own logprobs."""

import re
from collections import Counter
from collections.abc import Callable
from functools import partial

from ...workloads.divergence import best, margin
from .asker import REPEATING, STORY, Answer, Asker, Broken, Untold, together

CHANT = "no no no no no no no no no no"  # a drafter proposes just the tokens that are to be penalised
PENALTY = 2.0
CLEAR = 0.1  # nats
HOT = 2.0
SEEDS = 16
CHOICES = 4
Charge = Callable[[int], float]  # of a token that has come so many times


def _first_breach(answer: Answer, charge: Charge) -> tuple[int, int] | None:
    """Finds a place at which another token was the best after the penalty, and gives that token too."""
    seen = Counter[int]()
    for place, (token, rating) in enumerate(zip(answer.ids, answer.ratings, strict=True)):
        penalised = {other: value - charge(seen[other]) for other, value in rating.items()}
        if margin(token, penalised) > CLEAR:
            return place, best(penalised)
        seen[token] += 1
    return None


def _has_turned(answer: Answer) -> bool:
    return any(
        margin(token, rating) > CLEAR for token, rating in zip(answer.ids, answer.ratings, strict=True)
    )


def _is_in_the_logprobs(asker: Asker, prompt: str, answer: Answer, place: int, rival: int) -> bool:
    """Tells whether the logprobs have the penalty in them already, as with a processed `logprobs-mode`."""
    if _has_turned(answer):
        return False
    plain = asker.rated(prompt, place + 1)
    if plain.ids != answer.ids[: place + 1]:
        return True
    token = answer.ids[place]
    leads = [
        rating[token] - rating.get(rival, -1e9) for rating in (plain.ratings[place], answer.ratings[place])
    ]
    return abs(leads[0] - leads[1]) > PENALTY / 2


def _penalty(name: str, charge: Charge, asker: Asker) -> None:
    prompts = [CHANT, STORY, "The"]
    answers = together(lambda prompt: asker.rated(prompt, 24, **{name: PENALTY}), prompts)
    is_shown = any(map(_has_turned, answers))
    for prompt, answer in zip(prompts, answers, strict=True):
        if breach := _first_breach(answer, charge):
            if not _is_in_the_logprobs(asker, prompt, answer, *breach):
                raise Broken(
                    f"token {breach[0] + 1} of {answer.text!r} is not the best after a penalty of {PENALTY:g}"
                )
            is_shown = True
    if not is_shown:
        raise Untold("no token that came again was close to another")


presence_penalty = partial(_penalty, "presence_penalty", lambda times: PENALTY * bool(times))
frequency_penalty = partial(_penalty, "frequency_penalty", lambda times: PENALTY * times)


def repetition_penalty(asker: Asker) -> None:
    """Uses a penalty so large that hardly a token comes twice, since logprobs cannot tell its exact effect."""
    prompt = set(asker.session.tokenize(REPEATING))

    def repeats(answer: Answer) -> int:
        return sum(token in prompt or token in answer.ids[:at] for at, token in enumerate(answer.ids))

    plain, penalised = together(lambda by: asker.with_ids(REPEATING, 24, repetition_penalty=by), (1.0, 100.0))
    if repeats(plain) < 6:
        raise Untold("the model repeats too little without it")
    if repeats(penalised) > 0.75 * repeats(plain):
        raise Broken(
            f"with a penalty of 100, {repeats(penalised)} of 24 tokens are repeats: {penalised.text!r}"
        )


def _two_words(asker: Asker) -> list[int]:
    return [asker.session.tokenize(f"a {word}")[-1] for word in ("garden", "winter")]


def logit_bias(asker: Asker) -> None:
    token = _two_words(asker)[0]
    answer = asker.with_ids(REPEATING, 5, logit_bias={str(token): 100})
    if set(answer.ids) != {token}:
        raise Broken(f"with a bias of 100 for token {token}, it wrote {answer.ids}")


def allowed_token_ids(asker: Asker) -> None:
    allowed = _two_words(asker)
    answer = asker.with_ids(REPEATING, 8, allowed_token_ids=allowed)
    if not set(answer.ids) <= set(allowed):
        raise Broken(f"allowed only {allowed}, it wrote {answer.ids}")


def bad_words(asker: Asker) -> None:
    """Goes by token ids, since vLLM bans a word's own tokens and no other spelling of it."""
    session, banned = asker.session, {}
    one_token = len(session.tokenize("a"))  # with any token that starts a text
    for token in asker.usual.ids[:12]:
        word = session.detokenize([token]).strip()
        if not re.fullmatch("[a-z]{2,}", word) or session.tokenize(f"a {word}")[-1] != token:
            continue
        # vLLM bans a word after a space only if it has as many tokens there as at the start of a text.
        if len(session.tokenize(word)) == one_token:
            banned[word] = token
    if not banned:
        raise Untold("the answer has no word that is one token")
    words = list(banned)[:4]
    for word, answer in zip(
        words, together(lambda word: asker.with_ids(REPEATING, 12, bad_words=[word]), words), strict=True
    ):
        if banned[word] in answer.ids:
            raise Broken(f"told not to write {word!r}, it wrote {answer.text!r}")


def _only_the_best(name: str, value: float, asker: Asker) -> None:
    def send(_: int) -> Answer:
        return asker.rated("The", 1, temperature=HOT, **{name: value})

    for answer in together(send, range(8)):
        if margin(answer.ids[0], answer.ratings[0]) > CLEAR:
            raise Broken(f"with {name}: {value:g}, which leaves only the best token, it drew {answer.text!r}")


top_p = partial(_only_the_best, "top_p", 1e-6)
min_p = partial(_only_the_best, "min_p", 1.0)


def seed(asker: Asker) -> None:
    """Allows some misses, since noise can turn a draw. Without the seed, nearly all would miss."""

    def draw(number: int) -> str:
        return asker.complete("The", 1, temperature=HOT, seed=number).text

    first, again = ([draw(number) for number in range(SEEDS)] for _ in range(2))
    if len(set(first)) == 1:
        raise Broken(f"{SEEDS} seeds all draw {first[0]!r} at a temperature of {HOT:g}")
    same = sum(one == other for one, other in zip(first, again, strict=True))
    if same < SEEDS / 2:
        raise Broken(f"only {same} of {SEEDS} seeds drew the same token twice")


def n(asker: Asker) -> None:
    tokens = 16 if asker.can_sample_drafts else 1

    def send(stream: bool) -> list[Answer]:
        return asker.choices("The", tokens, n=CHOICES, temperature=HOT, stream=stream)

    for answers in together(send, (False, True)):
        finished = sum(bool(answer.finish) for answer in answers)
        if finished != CHOICES:
            raise Broken(f"asked for {CHOICES} choices, it gave {finished}")
        if tokens > 1 and answers[0].text and len({answer.text for answer in answers}) == 1:
            raise Broken(f"all {CHOICES} choices are {answers[0].text!r} at a temperature of {HOT:g}")


def logprobs(asker: Asker) -> None:
    for answer in together(lambda stream: asker.rated(REPEATING, 8, stream=stream), (False, True)):
        if any(token not in rating for token, rating in zip(answer.ids, answer.ratings, strict=True)):
            raise Broken("a token is missing from its own logprobs")
    # A parser that holds tokens back may drop their logprobs from a stream, so a chat is sent whole.
    if asker.description.chat:
        chat = asker.chat("Count from one to ten.", 8, logprobs=True, top_logprobs=1, max_tokens=8)
        if chat.listed != [1] * chat.usage.get("completion_tokens", 0):
            raise Broken(
                f"a chat of {chat.usage.get('completion_tokens')} tokens has logprobs for {sum(chat.listed)}"
            )
