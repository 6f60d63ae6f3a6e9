"""Which of a preset's values are secrets, by where they stand and where they come from."""

import os
import re
from urllib.parse import parse_qsl, quote, quote_plus

from .. import redact
from .schema import Preset

_PLAIN_HEADERS = ("accept", "content-type", "user-agent", "host", "x-data-parallel-rank")
_PLAIN_PARAMETERS = ("api-version", "version", "model")
_PLAIN_FIELDS = re.compile(  # they shape the answer, so a baseline must tell their values apart
    r"reasoning.*|thinking.*|chat_template.*|guided_.*|structured_outputs|response_format|tools?(_choice)?"
    r"|stop.*|model|seed|temperature|(top|min|max)_.*|.*_penalty|verbosity|service_tier"
)


def _in_query(url: str) -> list[str]:
    values = [
        value for name, value in parse_qsl(url.partition("?")[2]) if name.lower() not in _PLAIN_PARAMETERS
    ]
    return [spell(value) for value in values if "${" not in value for spell in (str, quote, quote_plus)]


def remember_secrets(preset: Preset) -> None:
    client = preset.client
    redact.publish(preset.name)
    redact.publish(preset.model or "")
    redact.remember_named(os.environ)
    redact.remember_within([preset.env, client.extra_body, {"api_key": client.api_key}])
    for name, value in client.headers.items():
        if name.lower() not in _PLAIN_HEADERS:
            redact.remember([value, value.rpartition(" ")[2]])
    redact.remember(_in_query(preset.launch.url or ""))
    own_fields = [value for name, value in client.extra_body.items() if not _PLAIN_FIELDS.fullmatch(name)]
    filled_in = re.findall(r"\$\{(\w+)", str(own_fields))
    redact.remember(os.environ.get(name, "") for name in filled_in)
