"""The tree of a script, from tree-sitter-bash, and the words of its commands."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, lru_cache

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

_SUBSTITUTIONS = ("command_substitution", "arithmetic_expansion", "process_substitution")
_KEEP_THEIR_LINES = ("comment", "raw_string", "ansi_c_string", "heredoc_body", "heredoc_content")


@dataclass(frozen=True)
class Word:
    """As it is written, with the text of each $(...) in it: only the grammar knows where those end."""

    text: str
    substitutions: tuple[str, ...] = ()


@cache
def _parser() -> Parser:
    return Parser(Language(tree_sitter_bash.language()))


@lru_cache(256)
def parse(text: str) -> Node:
    """The grammar misreads a backticked comment, and a line that is continued in the middle of a word."""
    source = re.sub(rb"`\s*#[^`\n]*`", b"", text.encode()) + b"\n"
    root = _parser().parse(source).root_node

    def joined(found: re.Match[bytes]) -> bytes:
        around = root.descendant_for_byte_range(found.start(), found.start() + 1)
        return found[0] if around and around.type in _KEEP_THEIR_LINES else b""

    mended = re.sub(rb"(?<=[^\s\\])\\\n(?=\S)", joined, source)
    return root if mended == source else _parser().parse(mended).root_node


def text_of(node: Node | None) -> str:
    return node.text.decode(errors="replace") if node and node.text else ""


def descendants(node: Node) -> Iterator[Node]:
    pending = [node]
    while pending:
        yield (current := pending.pop())
        pending += reversed(current.children)


def word_of(*nodes: Node) -> Word:
    inner = (found for node in nodes for found in descendants(node) if found.type in _SUBSTITUTIONS)
    return Word("".join(map(text_of, nodes)), tuple(text_of(found).strip() for found in inner))


def words_of(nodes: Iterable[Node]) -> list[Word]:
    """The grammar splits some words, so nodes that touch are one."""
    groups: list[list[Node]] = []
    for node in (node for node in nodes if node.type != "comment"):
        if groups and groups[-1][-1].end_byte == node.start_byte:
            groups[-1].append(node)
        else:
            groups.append([node])
    return [word_of(*group) for group in groups]


def statements(node: Node) -> list[Node]:
    return [child for child in node.named_children if child.type != "comment"]
