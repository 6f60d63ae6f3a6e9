"""Reading YAML and .env files strictly: no duplicate keys, no alias bombs, no guessed types in text."""

import io
import re
from pathlib import Path
from typing import Any

import yaml

from ..errors import InputError
from ..files import MIB, pasting_fix, read_text

FILE_LIMIT = MIB
NODE_LIMIT = 50_000
DEPTH_LIMIT = 40
# YAML would read 0.10 as 0.1, 010 as 8 and `on` as true. Under these keys the text is what counts.
_TEXT_KEYS = {"env", "environment", "headers", "command", "entrypoint", "python", "aliases", "model"}
_TEXT_KEYS |= {"revision", "tokenizer-revision", "tokenizer_revision", "code-revision", "code_revision"}
_TAG = "tag:yaml.org,2002:"
# A line up to its value. A no-break space there, as web pages give, would become part of a key.
_LAYOUT = re.compile(r"(?m)^[- \xa0]*(?:[\w.-]+:[ \xa0]*)?")


def _check_shape(text: str, where: str) -> None:
    """Counts what the aliases would expand to, without expanding them."""
    sizes: dict[str, int] = {}
    opened: list[tuple[str | None, int]] = []
    total = 0
    for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in opened):
                raise InputError(f"{where}: the alias *{event.anchor} contains itself; remove it")
            total += sizes.get(event.anchor or "", 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor or ""] = total - before
        else:
            total += 1
        if total > NODE_LIMIT or len(opened) > DEPTH_LIMIT:
            raise InputError(
                f"{where}: is over the limit of {NODE_LIMIT} values or {DEPTH_LIMIT} levels "
                "once aliases are expanded; make it smaller"
            )


def _keep_text(node: yaml.Node) -> None:
    if isinstance(node, yaml.MappingNode):
        leaves = [value for _, value in node.value]
    else:
        leaves = node.value if isinstance(node, yaml.SequenceNode) else [node]
    for leaf in leaves:
        if isinstance(leaf, yaml.ScalarNode) and leaf.tag != _TAG + "null":
            leaf.tag = _TAG + "str"


def _keep_blanks(node: yaml.Node) -> None:
    """A limit that was left blank must be refused, and not read as the `null` that removes one."""
    for _, value in node.value if isinstance(node, yaml.MappingNode) else []:
        if value.value == "":
            value.tag = _TAG + "str"
        _keep_blanks(value)


def _prepare(node: yaml.Node, where: str) -> None:
    if isinstance(node, yaml.MappingNode):
        seen: set[str] = set()
        for key, value in node.value:
            if key.tag != _TAG + "merge" and isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise InputError(
                        f"{where}:{key.start_mark.line + 1}: '{key.value}' is set twice; keep one"
                    )
                seen.add(key.value)
                key.tag = _TAG + "str"
                if key.value.lower() in _TEXT_KEYS:
                    _keep_text(value)
                elif key.value.lower() == "expect":
                    _keep_blanks(value)
            _prepare(value, where)
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _prepare(item, where)
    elif node.tag in (_TAG + "timestamp", _TAG + "value") or (node.tag == _TAG + "int" and ":" in node.value):
        node.tag = _TAG + "str"


def parse_yaml(text: str, where: str) -> Any:
    text = _LAYOUT.sub(lambda found: found[0].replace("\xa0", " "), text)
    try:
        _check_shape(text, where)
        loader = yaml.SafeLoader(text)
        if (node := loader.get_single_node()) is None:
            return None
        _prepare(node, where)
        return loader.construct_document(node)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        fix = pasting_fix(text, line) or (
            "indent with spaces, not tabs" if "\n\t" in text else "check the indentation and quotes"
        )
        raise InputError(f"{where}:{line}: is not valid YAML: {error.problem}; {fix}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{where}: is not valid YAML: {str(error).splitlines()[0]}") from None


def read_mapping(path: Path) -> dict[str, Any]:
    data = parse_yaml(read_text(path, FILE_LIMIT), str(path))
    if not isinstance(data, dict):
        raise InputError(f"{path}: must hold `key: value` lines, such as `model: Qwen/Qwen3-8B`")
    return data


def read_env(path: Path) -> dict[str, str]:
    return parse_env(read_text(path, FILE_LIMIT), str(path))


def parse_env(text: str, path: str) -> dict[str, str]:
    """The variables of a .env file. References such as ${NAME} are left for later."""
    from dotenv.parser import parse_stream

    variables: dict[str, str] = {}
    for entry in parse_stream(io.StringIO(text)):
        where = f"{path}:{entry.original.line}"
        if entry.error or (entry.key is not None and not (entry.key.isascii() and entry.key.isidentifier())):
            raise InputError(f"{where}: cannot be read; write each line as NAME=value")
        if entry.key is not None:
            value = f"${{{entry.key}:-}}" if entry.value is None else entry.value
            if variables.setdefault(entry.key, value) != value:
                raise InputError(f"{where}: '{entry.key}' is set twice; keep one")
    return variables


def dump_yaml(data: object) -> str:
    return yaml.safe_dump(data, sort_keys=False, allow_unicode=True, width=1000)
