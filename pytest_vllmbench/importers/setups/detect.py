"""Telling what kind of file this is, and importing it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...errors import InputError
from ...files import read_text
from ...presets.foreign import foreign_format, is_vllm_config
from ...presets.layer import is_native, sidecar
from ...presets.lint import dropped_by_vllm
from ...presets.yamlfile import FILE_LIMIT, parse_yaml, read_env
from .compose import take_compose
from .compose_layers import services_of
from .draft import Draft
from .kbench import take_target
from .kubernetes import take_manifest
from .recipes import is_sparkrun, take_catalogue_recipe, take_sparkrun
from .script import take_script
from .systemd import take_unit
from .unfilled import mark_unfilled
from .unread import refuse_unread

_READ = "a vLLM config, a compose file, a Kubernetes Pod or Deployment, a recipe, a systemd unit or a script"


@dataclass(frozen=True)
class Given:
    """What the user says besides the file."""

    arguments: Sequence[str] = ()  # of a script
    env: Mapping[str, str] = field(default_factory=dict)
    overrides: Sequence[Path] = ()  # more compose files
    root: Path = field(default_factory=Path.cwd)


def _is_yaml(path: Path, text: str) -> bool:
    first = re.search(r"(?m)^\s*([^#\s].*)$", text)
    return path.suffix.lower() in (".yaml", ".yml", ".json") or bool(
        first and not text.startswith("#!") and re.match(r"---|\{|[\w.-]+:(\s|$)", first[1])
    )


def _documents(path: Path, text: str) -> list[Any]:
    if re.search(r"\{\{-? *(\.Values|include|if|toYaml)\b", text):
        raise InputError(f"{path}: is a Helm template; import what `helm template` prints")
    starts = [0, *(found.end() for found in re.finditer(r"(?m)^---[ \t]*(#.*)?$", text))]
    parts = re.split(r"(?m)^---[ \t]*(?:#.*)?$", text)
    # Empty lines in front keep the numbers in a message true.
    found = (
        parse_yaml("\n" * text.count("\n", 0, at) + part, str(path))
        for at, part in zip(starts, parts, strict=True)
        if part.strip()
    )
    return [document for document in found if document is not None]


def _take_config(draft: Draft, path: Path, text: str, data: dict[str, Any]) -> None:
    if (name := foreign_format(data)) or (is_native(data) and not is_vllm_config(data)):
        what = name or f"YAML of some other tool (its keys are {', '.join(list(data)[:4])})"
        raise InputError(
            f"is {what}, which is not read; import {_READ}, or take a snapshot of the running server"
        )
    draft.data = {"server": data} if is_native(data) else data
    if env_file := sidecar(path, is_native(data)):
        draft.data["env"] = read_env(env_file) | (draft.data.get("env") or {})
    elif mentioned := re.search(r"[\w.-]+\.env\b", text):
        draft.note(f"it mentions {mentioned[0]}, which is not beside it, so no env switch is listed")
    draft.unknown += dropped_by_vllm(path) if path.is_file() else []


def _take_yaml(
    draft: Draft, path: Path, text: str, documents: list[Any], wanted: str | None, given: Given
) -> None:
    data = documents[0]
    if "apiVersion" in data:
        take_manifest(draft, documents, wanted)
    elif len(documents) > 1:
        raise InputError("holds several YAML documents; keep the one to import")
    elif "services" in data:
        take_compose(draft, services_of(path, data, given.overrides or None), wanted)
    elif "targets" in data:
        take_target(draft, data, wanted)
    elif isinstance(data.get("model"), dict) and "model_id" in data["model"]:
        take_catalogue_recipe(draft, data, wanted)
    elif is_sparkrun(data):
        take_sparkrun(draft, data)
    else:
        _take_config(draft, path, text, data)


def import_file(
    path: Path,
    variables: Mapping[str, str],
    service: str | None = None,
    text: str | None = None,
    given: Given | None = None,
) -> Draft:
    text, given = read_text(path, FILE_LIMIT) if text is None else text, given or Given()
    refuse_unread(path, text)
    is_unit = not text.startswith("#!") and re.search(r"(?m)^\s*\[Service\]", text) and "<<" not in text
    documents = _documents(path, text) if _is_yaml(path, text) and not is_unit else []
    draft = Draft(path.parent, {**variables, **given.env}, given.root.absolute())
    try:
        if is_unit:
            take_unit(draft, text, path, given.env)
        elif documents and isinstance(documents[0], dict):
            _take_yaml(draft, path, text, documents, service, given)
        elif documents and isinstance(documents[0], list):
            raise InputError(
                f"is a YAML list, such as an Ansible playbook, which is not read; import {_READ}"
            )
        else:
            take_script(draft, text, path, given.arguments, given.env)
        mark_unfilled(draft)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        # Other people's formats: any level may hold something that their own tools would refuse too.
        raise InputError(
            f"{path}: is not laid out as its format requires ({error}); check it with the tool that reads it"
        ) from None
    return draft
