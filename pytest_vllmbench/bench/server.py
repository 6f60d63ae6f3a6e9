"""What the `vllm_server` fixture gives."""

from functools import cached_property

import httpx

from ..client.control import http_client
from ..servers.deployment import Deployment


class Server:
    """The running server."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment

    @property
    def url(self) -> str:
        """The base of its OpenAI API, which ends in /v1 as a rule."""
        return self._deployment.session.endpoint.url

    @property
    def model(self) -> str:
        """The name to send as `model`."""
        return self._deployment.session.model

    @property
    def api_key(self) -> str:
        """Its key, or "EMPTY" if it has none: the OpenAI SDK insists on one."""
        header = self._deployment.session.endpoint.headers.get("authorization", "")
        return header.removeprefix("Bearer ") or "EMPTY"

    @cached_property
    def client(self) -> httpx.Client:
        """A client with `url` as its base, and the key set. It is closed when the server stops."""
        return self._deployment.resources.cleanup.enter_context(
            http_client(self._deployment.session.endpoint)
        )

    @property
    def context_limit(self) -> int | None:
        """The most tokens of a prompt and its answer together, if the server says."""
        return self._deployment.session.context_limit

    @property
    def identity(self) -> dict[str, str]:
        """What is under test: its version, model, flags and variables."""
        return dict(self._deployment.identity)

    @property
    def log(self) -> str:
        """Its log so far. An attached server's is empty."""
        return self._deployment.connection.read_log()

    def __repr__(self) -> str:
        return f"<server of {self._deployment.preset.name}>"
