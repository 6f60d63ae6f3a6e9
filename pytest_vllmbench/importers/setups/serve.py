"""Finding the model server in a command line."""

import os
from collections.abc import Sequence

_MODULES = ("vllm.entrypoints.openai.api_server", "vllm.entrypoints.launchers.api_server")


def split_program(argv: Sequence[str]) -> tuple[list[str], list[str]] | None:
    """The words that start the server, and its own arguments. None if no known server is there."""
    for index, word in enumerate(argv):
        name, serves = os.path.basename(word), list(argv[index + 1 : index + 2]) == ["serve"]
        if serves and name in ("vllm", "vllm.entrypoints.cli.main"):
            return list(argv[: index + 2]), list(argv[index + 2 :])
        if word in _MODULES:  # it takes no positional model, so use the command that does
            return [*argv[:index], "vllm.entrypoints.cli.main", "serve"], list(argv[index + 1 :])
        if name == "llama-server":
            return list(argv[: index + 1]), list(argv[index + 1 :])
    return None
