"""Telling what kind of file this is, and importing it."""

import re
from collections.abc import Mapping
from pathlib import Path

from ...errors import InputError
from ...files import read_text
from ...presets.layer import is_native, sidecar
from ...presets.lint import dropped_by_vllm
from ...presets.yamlfile import FILE_LIMIT, parse_yaml, read_env
from .command import take_command
from .compose import take_compose
from .draft import Draft
from .kbench import take_target


def _is_yaml(path: Path, text: str) -> bool:
    first = re.search(r"(?m)^\s*([^#\s].*)$", text)
    return path.suffix.lower() in (".yaml", ".yml", ".json") or bool(
        first and re.match(r"---|\{|[\w.-]+:(\s|$)", first[1])
    )


def import_file(
    path: Path, variables: Mapping[str, str], service: str | None = None, text: str | None = None
) -> Draft:
    text = read_text(path, FILE_LIMIT) if text is None else text
    data = parse_yaml(text, str(path)) if _is_yaml(path, text) else None
    draft = Draft(path.parent, variables)
    try:
        if not isinstance(data, dict):
            take_command(draft, text)
        elif "services" in data:
            if (dotenv := path.parent / ".env").is_file():
                draft.variables = {**read_env(dotenv), **variables}
            take_compose(draft, data["services"], service)
        elif "targets" in data:
            take_target(draft, data, service)
        else:
            draft.data = {"server": data} if is_native(data) else data
            if env_file := sidecar(path, is_native(data)):
                draft.data["env"] = read_env(env_file) | (draft.data.get("env") or {})
            elif mentioned := re.search(r"[\w.-]+\.env\b", text):
                draft.cannot_know(
                    f"it mentions {mentioned[0]}, which is not beside it, so no env switch is listed"
                )
            draft.unknown += dropped_by_vllm(path) if path.is_file() else []
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        # Other people's formats: any level may hold something that their own tools would refuse too.
        raise InputError(
            f"{path}: is not laid out as its format requires ({error}); check it with the tool that reads it"
        ) from None
    return draft
