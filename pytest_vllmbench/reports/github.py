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
from .sentences import doubts

SUMMARY_LIMIT = 1024 * 1024  # for each step
COMMENT_LIMIT = 65_000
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
            yield _command("warning", "\n".join([result.advice, *doubts(result)]), title=title)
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


def _pull_request() -> dict[str, Any]:
    with suppress(OSError, ValueError, KeyError):
        return dict(json.loads(Path(os.environ["GITHUB_EVENT_PATH"]).read_bytes())["pull_request"])
    return {}


def pull_request_labels() -> list[str]:
    return [label["name"] for label in _pull_request().get("labels") or ()]


def post_comment(run: RunResult) -> str:
    """Adds the summary to the pull request, or updates the one that an earlier run added."""
    if (number := _pull_request().get("number")) is None:
        return "this is not a pull request, so there is nothing to comment on"
    if not (token := os.environ.get("GITHUB_TOKEN")) or not os.environ.get("GITHUB_REPOSITORY"):
        raise InputError("GITHUB_TOKEN and GITHUB_REPOSITORY must be set to comment")
    marker = f"<!-- vllmbench {digest([[result.name, result.machine.name] for result in run.presets])} -->\n"
    body = {"body": marker + summary(run, COMMENT_LIMIT)}
    api = f"{os.environ.get('GITHUB_API_URL', 'https://api.github.com')}/repos/{os.environ['GITHUB_REPOSITORY']}/issues"
    headers = {"authorization": f"Bearer {token}", "accept": "application/vnd.github+json"}
    try:
        with httpx.Client(headers=headers, timeout=30) as client:
            for page in range(1, 31):
                listed: list[Any] = (
                    client.get(f"{api}/{number}/comments", params={"per_page": 100, "page": page})
                    .raise_for_status()
                    .json()
                )
                # Anyone can paste the marker; only a bot's comment is ours.
                if ours := [
                    c
                    for c in listed
                    if (c.get("body") or "").startswith(marker) and (c.get("user") or {}).get("type") == "Bot"
                ]:
                    client.patch(f"{api}/comments/{ours[0]['id']}", json=body).raise_for_status()
                    return "updated the comment"
                if len(listed) < 100:
                    break
            client.post(f"{api}/{number}/comments", json=body).raise_for_status()
    except httpx.HTTPError as error:
        raise InputError(
            f"the comment was not posted ({str(error).splitlines()[0]}); the job needs `pull-requests: write`"
        ) from None
    return "added a comment"
