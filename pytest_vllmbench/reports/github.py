"""GitHub Actions: the job summary, annotations, and one pull-request comment."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx

from ..errors import InputError
from ..records.raw import digest
from ..records.results import RunResult
from ..redact import printable
from .markdown import summary
from .overview import headline, problems, worse_numbers

SUMMARY_LIMIT = 1024 * 1024  # for each step
COMMENT_LIMIT = 65_000
LABEL = "accept-baseline"
PAGE, MOST_PAGES = 100, 30
ANNOTATION_LIMIT = 10  # GitHub shows no more of each level for a step


def write_job_summary(run: RunResult) -> None:
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with Path(path).open("ab") as file:
                file.write(summary(run, SUMMARY_LIMIT - file.tell() - 4096).encode())
        except OSError as error:
            raise InputError(f"{path}: the job summary was not written: {error.strerror}") from None


def _command(level: str, message: str, **properties: str) -> str:
    def data(text: str) -> str:
        return printable(text).replace("%", "%25").replace("\n", "%0A")

    listed = ",".join(
        f"{name}={data(value).replace(':', '%3A').replace(',', '%2C')}" for name, value in properties.items()
    )
    return f"::{level} {listed}::{data(message[:2000])}"


def annotations(run: RunResult) -> Iterator[str]:
    errors: dict[str, str] = {}
    for result in run.presets:
        title = f"{result.name}: {result.verdict}"
        if result.verdict.warns:
            lines = [headline(result), *map(str, worse_numbers(result))]
            lines += [problem.line for problem in problems(result)]
            yield _command("warning", "\n".join([*lines, result.advice]), title=title)
        files = {case.key: case.nodeid.partition("::")[0] for case in result.cases}
        reasons = defaultdict[str, list[str]](list)
        for ruling in result.decision.failures:
            reasons[ruling.test].append(ruling.reason)
        for test, message in ((test, "\n".join(lines)) for test, lines in reasons.items()):
            where = {"file": files[test]} if test in files else {}
            errors.setdefault(
                message, _command("error", message, **where, title=f"{result.name}: {test or result.verdict}")
            )
    yield from list(errors.values())[:ANNOTATION_LIMIT]


def _event() -> dict[str, Any]:
    with suppress(OSError, ValueError, KeyError):
        return dict(json.loads(Path(os.environ["GITHUB_EVENT_PATH"]).read_bytes()))
    return {}


def _pull_request() -> dict[str, Any]:
    return _event().get("pull_request") or {}


def _api() -> httpx.Client:
    """Opens a client for the issues of this repository, among which GitHub counts pull requests."""
    if not (os.environ.get("GITHUB_TOKEN") and os.environ.get("GITHUB_REPOSITORY")):
        raise InputError("GITHUB_TOKEN and GITHUB_REPOSITORY must be set")
    server = os.environ.get("GITHUB_API_URL", "https://api.github.com")
    headers = {
        "authorization": f"Bearer {os.environ['GITHUB_TOKEN']}",
        "accept": "application/vnd.github+json",
    }
    return httpx.Client(
        base_url=f"{server}/repos/{os.environ['GITHUB_REPOSITORY']}/issues", headers=headers, timeout=30
    )


def _listed(client: httpx.Client, path: str) -> Iterator[Any]:
    for page in range(1, MOST_PAGES + 1):
        rows = client.get(path, params={"per_page": PAGE, "page": page}).raise_for_status().json()
        yield from rows
        if len(rows) < PAGE:
            return


def _adder(event: Any, kind: str, who: str) -> str:
    added = event.get(kind) == "labeled" and (event.get("label") or {}).get("name") == LABEL
    return str((event.get(who) or {}).get("login", "")) if added else ""


def who_labelled(ask_github: bool = False) -> str:
    """Gives the login that last added our label. The job's own event has it only if that started the job."""
    if LABEL not in pull_request_labels():
        return ""
    if (login := _adder(_event(), "action", "sender")) or not ask_github:
        return login
    with suppress(httpx.HTTPError, InputError, ValueError), _api() as client:
        for event in _listed(client, f"{_pull_request()['number']}/events"):
            login = _adder(event, "event", "actor") or login
    return login


def pull_request_labels() -> list[str]:
    return [label["name"] for label in _pull_request().get("labels") or ()]


def post_comment(run: RunResult) -> str:
    """Adds the summary to the pull request, or updates the one that an earlier run added."""
    if (number := _pull_request().get("number")) is None:
        return "this is not a pull request, so there is nothing to comment on"
    marker = f"<!-- vllmbench {digest([[result.name, result.machine.name] for result in run.presets])} -->\n"
    body = {"body": marker + summary(run, COMMENT_LIMIT)}
    try:
        with _api() as client:
            for comment in _listed(client, f"{number}/comments"):
                # Anyone can paste the marker; only a bot's comment is ours.
                by_a_bot = (comment.get("user") or {}).get("type") == "Bot"
                if by_a_bot and (comment.get("body") or "").startswith(marker):
                    client.patch(f"comments/{comment['id']}", json=body).raise_for_status()
                    return "updated the comment"
            client.post(f"{number}/comments", json=body).raise_for_status()
    except httpx.HTTPError as error:
        raise InputError(
            f"the comment was not posted ({str(error).splitlines()[0]}); the job needs `pull-requests: write`"
        ) from None
    return "added a comment"
