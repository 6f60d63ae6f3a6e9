"""The fields that say where an answer begins and ends, and the counts that come with it."""

from itertools import product

from .asker import REPEATING, STORY, Answer, Asker, Broken, Untold, together

STOP_LENGTH = 5  # characters, so that most stop strings lie across two tokens
NEVER = "no text has this in it"  # a stream holds back as many characters, until its end
LEAST_TOKENS = 12
ACCENTED = "Grüße aus Köln 🌊 港の船。" * 3
_DIVERGED = "the text went another way each time"


def _stops(asker: Asker) -> list[str]:
    text = asker.usual.text
    stops = [
        text[len(text) * part // 8 :][:STOP_LENGTH] for part in (0, 2, 3, 4, 5)
    ]  # noise seldom reaches the first
    return [*(stop for stop in stops if stop.strip()), NEVER]


def _require_stopped(asker: Asker, answers: list[tuple[str, Answer]], keeps_stop: bool) -> None:
    usual = asker.usual
    for stop, answer in answers:
        before, found, after = answer.text.partition(stop)
        if after or (found and not keeps_stop):
            raise Broken(f"asked to stop at {stop!r}, it wrote {answer.text!r}")
        if answer.finish == "stop" and keeps_stop and not found:
            raise Broken(f"asked to keep the stop string {stop!r}, it wrote {answer.text!r}")
        is_usual = answer.ids and answer.ids == usual.ids[: len(answer.ids)]
        if is_usual and before.strip() != usual.text.partition(stop)[0].strip():
            raise Broken(f"asked to stop at {stop!r} in {usual.text!r}, it wrote {answer.text!r}")
    if all(answer.finish != "stop" for _, answer in answers):
        raise Untold(_DIVERGED)


def stop(asker: Asker) -> None:
    def send(case: tuple[str, bool]) -> tuple[str, Answer]:
        return case[0], asker.complete(REPEATING, 20, stop=[case[0]], stream=case[1])

    _require_stopped(asker, together(send, product(_stops(asker), (False, True))), keeps_stop=False)


def include_stop_str_in_output(asker: Asker) -> None:
    def send(stop: str) -> tuple[str, Answer]:
        return stop, asker.complete(REPEATING, 20, stop=[stop], include_stop_str_in_output=True)

    _require_stopped(asker, together(send, _stops(asker)), keeps_stop=True)


def _usual_ids(asker: Asker) -> list[int]:
    if not asker.usual.ids:
        raise Untold("the server returns no token ids")
    return asker.usual.ids


def stop_token_ids(asker: Asker) -> None:
    tokens = _usual_ids(asker)[4:8]
    answers = together(lambda token: asker.with_ids(REPEATING, 12, stop_token_ids=[token]), tokens)
    for token, answer in zip(tokens, answers, strict=True):
        if token in answer.ids[:-1]:
            raise Broken(f"asked to stop at token {token}, it went on: {answer.ids}")
    if all(answer.finish != "stop" for answer in answers):
        raise Untold(_DIVERGED)


def min_tokens(asker: Asker) -> None:
    def send(token: int) -> Answer:
        return asker.with_ids(REPEATING, LEAST_TOKENS + 2, stop_token_ids=[token], min_tokens=LEAST_TOKENS)

    for answer in together(send, _usual_ids(asker)[:4]):
        if len(answer.ids) < LEAST_TOKENS:
            raise Broken(f"asked for at least {LEAST_TOKENS} tokens, it stopped after {len(answer.ids)}")


def max_tokens(asker: Asker) -> None:
    """Tries lengths in a row, since one of them ends inside a step of several tokens."""
    lengths = range(5, 9)
    for length, answer in zip(
        lengths, together(lambda n: asker.with_ids(REPEATING, n), lengths), strict=True
    ):
        if (len(answer.ids), answer.finish) != (length, "length"):
            raise Broken(
                f"asked for {length} tokens, it gave {len(answer.ids)} and the reason {answer.finish!r}"
            )


def usage(asker: Asker) -> None:
    prompt = len(asker.session.tokenize(REPEATING))
    for answer in together(lambda stream: asker.with_ids(REPEATING, 7, stream=stream), (False, True)):
        made = len(answer.ids)
        true = {"prompt_tokens": prompt, "completion_tokens": made, "total_tokens": prompt + made}
        claimed = {name: answer.usage.get(name) for name in true}
        if claimed != true:
            raise Broken(f"it claims {claimed}, and the tokens are {true}")


def echo(asker: Asker) -> None:
    text = asker.complete(STORY, 2, echo=True, return_token_ids=False).text  # with ids, only those are echoed
    if not text.startswith(STORY):
        raise Broken(f"the answer does not begin with the prompt: {text!r}")


def truncate_prompt_tokens(asker: Asker) -> None:
    count = asker.complete(REPEATING, 1, truncate_prompt_tokens=8).usage.get("prompt_tokens")
    if count != 8:
        raise Broken(f"asked to keep 8 tokens of the prompt, it counts {count}")


def _same_tokens(answers: list[Answer]) -> bool:
    whole, streamed = answers
    return whole.ids == streamed.ids if whole.ids and streamed.ids else whole.text == streamed.text


def stream(asker: Asker) -> None:
    """Holds that the same tokens give the same text. On a noisy server, shorter answers are likelier to agree."""
    for tokens in (16, 6, 2):
        answers = together(lambda way, n=tokens: asker.complete(ACCENTED, n, stream=way), (False, True))  # type: ignore[misc]
        if _same_tokens(answers):
            break
    else:
        raise Untold(_DIVERGED)
    whole, streamed = answers
    if (whole.text, whole.finish) != (streamed.text, streamed.finish):
        raise Broken(f"the same tokens are {whole.text!r} whole, and {streamed.text!r} streamed")
    if asker.description.chat and asker.description.thinks != "always":
        chats = together(lambda way: asker.chat(f"Repeat: {ACCENTED}", 12, stream=way), (False, True))
        said = [(chat.reasoning + chat.text).split() for chat in chats]
        if _same_tokens(chats) and "".join(said[0]) != "".join(said[1]):
            raise Broken(f"the same chat is {chats[0].text!r} whole, and {chats[1].text!r} streamed")
