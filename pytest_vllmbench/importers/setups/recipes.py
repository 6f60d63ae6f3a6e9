"""Recipes: sparkrun's, and those of vllm-project/recipes."""

import re
from typing import Any

from ...errors import InputError
from ...presets.flags import as_text, to_argv
from ...presets.known_flags import is_known
from .. import marks
from .compose import choose
from .container import Container, take_container
from .draft import Draft
from .program import take_arguments

_SIZES = ("tensor_parallel", "pipeline_parallel", "data_parallel")
_READ = ("model", "model_revision", "runtime", "container", "defaults", "env", "command", "volumes")
_ONLY_DESCRIBE = (
    "recipe_version", "name", "description", "maintainer", "metadata", "notes", "benchmark", "variants",
    "solo_only", "cluster_only", "min_nodes", "max_nodes",
)  # fmt: skip
_PLACEHOLDER = re.compile(r"(?<![$])\{(?:config\.)?([A-Za-z_][\w.]*)\}")


def is_sparkrun(data: dict[str, Any]) -> bool:
    return "recipe_version" in data or (
        "model" in data and bool({"container", "runtime", "defaults"} & data.keys())
    )


def take_sparkrun(draft: Draft, recipe: dict[str, Any]) -> None:
    command, defaults = str(recipe.get("command") or ""), recipe.get("defaults") or {}
    runtime = str(recipe.get("runtime") or ("vllm" if "vllm" in command or not command else "another"))
    if "vllm" not in runtime:
        raise InputError(
            f"is a sparkrun recipe for the runtime {runtime}, and only vLLM's are read; start it, and take a snapshot"
        )
    values = {
        "model": recipe.get("model"),
        "model_revision": recipe.get("model_revision"),
        "host": "0.0.0.0",
        "port": 8000,
    } | defaults

    def filled(text: str, depth: int = 0) -> str:
        def value(found: re.Match[str]) -> str:
            given = values.get(found[1])
            return (
                marks.unknown(found[0]) if given is None or depth > 5 else filled(as_text(given), depth + 1)
            )

        return _PLACEHOLDER.sub(value, text)

    if "{{" in command:  # the older recipes are Python format strings
        command = re.sub(
            r"\{\{|\}\}|\{\w+\}", lambda found: found[0] if len(found[0]) > 2 else found[0][0], command
        )
    flags = {
        (f"{key}_size" if key in _SIZES else key).replace("_", "-"): value for key, value in defaults.items()
    }
    own = to_argv(
        {flag: value for flag, value in flags.items() if is_known(flag) and value not in (False, None)}
    )
    argv = (
        ["bash", "-c", re.sub(r"\\[ \t]+\n", "\\\n", filled(command))]
        if command
        else ["vllm", "serve", *map(filled, ["{model}", *own])]
    )
    env = {
        name: re.sub(r"\{(config|launch)\.\w+\}", lambda found: filled(found[0]), as_text(value))
        for name, value in (recipe.get("env") or {}).items()
    }
    image = recipe.get("container") or marks.unknown("sparkrun's default")
    take_container(draft, Container(image, argv[:2], argv[2:], env, list(recipe.get("volumes") or [])))
    if recipe.get("model_revision") and draft.data.get("model") == recipe["model"]:
        draft.section("server").setdefault("revision", str(recipe["model_revision"]))
    for key in (key for key in recipe if recipe[key] and key not in (*_READ, *_ONLY_DESCRIBE)):
        draft.cannot_know(f"the recipe's `{key}` may change the server, and is not followed")
    if recipe.get("cluster_only") or int(recipe.get("min_nodes") or 1) > 1:
        draft.cannot_know(
            "the recipe needs several hosts, and a preset runs on one; attach to it with launch.url"
        )


def take_catalogue_recipe(draft: Draft, recipe: dict[str, Any], wanted: str | None) -> None:
    """With the features that are on unless they are switched off."""
    model, variants = recipe["model"], recipe.get("variants") or {"default": {}}
    variant = variants[choose(list(variants), ["default"] * ("default" in variants), wanted, "variant")] or {}
    optional, features = recipe.get("opt_in_features") or [], recipe.get("features") or {}
    parts = [
        (model, "base_"),
        (variant, "extra_"),
        *((found or {}, "") for name, found in features.items() if name not in optional),
    ]
    words = [as_text(word) for part, prefix in parts for word in part.get(f"{prefix}args") or []]
    draft.section("env").update(
        {n: as_text(v) for part, prefix in parts for n, v in (part.get(f"{prefix}env") or {}).items()}
    )
    image = variant.get("docker_image") or model.get("docker_image")
    if isinstance(image, str):
        draft.section("launch")["image"] = image
    take_arguments(draft, [variant.get("model_id") or model["model_id"], *words])
    for name in (
        name for name, found in features.items() if name not in optional and "modes" in (found or {})
    ):
        draft.cannot_know(f"the feature {name} has several modes; add the flags of one")
    if recipe.get("omni"):
        draft.cannot_know("the recipe is served by vLLM-Omni, whose options are not read")
    if recipe.keys() & {"compatible_strategies", "hardware_overrides"}:
        left = f"; and the optional {', '.join(optional)}" if optional else ""
        draft.note(f"what the recipe adds for your hardware is left out, the parallel size included{left}")
