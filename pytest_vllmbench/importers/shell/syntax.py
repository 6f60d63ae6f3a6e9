"""The tree of a script, from tree-sitter-bash, and the words of its commands."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import pairwise

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

MOST_MENDS = 50
_ON_ONE_LINE = (
    "command",
    "variable_assignment",
    "variable_assignments",
    "declaration_command",
    "unset_command",
)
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


def _at(root: Node, found: re.Match[bytes]) -> Node:
    return root.descendant_for_byte_range(found.start(), found.start() + 1) or root


def _join_words(source: bytes, root: Node) -> bytes:
    """A line that is continued in the middle of a word."""
    return re.sub(
        rb"(?<=[^\s\\])\\\n(?=\S)",
        lambda found: found[0] if _at(root, found).type in _KEEP_THEIR_LINES else b"",
        source,
    )


def _brace_names(source: bytes, root: Node) -> bytes:
    """After a quote, as in `"a"$B.c`, a $ may be taken for a letter."""

    def braced(found: re.Match[bytes]) -> bytes:
        sign = _at(root, found)
        is_lost = sign.type == "$" and sign.parent and sign.parent.type != "simple_expansion"
        return b"${%s}" % found[1] if is_lost else found[0]

    return re.sub(rb"\$([A-Za-z_]\w*|[\d@*#?])", braced, source)


def _end_lines(source: bytes, root: Node) -> bytes:
    """After some assignments, the next line may be taken for more of the same command."""
    ends = [
        before.end_byte
        for node in descendants(root)
        if node.type in _ON_ONE_LINE
        for before, after in pairwise(child for child in node.children if child.type != "comment")
        if re.search(rb"(?<!\\)\n", source[before.end_byte : after.start_byte])
    ]
    return b";".join(source[start:end] for start, end in pairwise([0, *sorted(ends), len(source)]))


@lru_cache(256)
def parse(text: str) -> Node:
    """Where the grammar misreads a text, it is given one that means the same. A backticked comment is dropped."""
    source = re.sub(rb"`\s*#[^`\n]*`", b"", text.encode()) + b"\n"
    root = _parser().parse(source).root_node
    for _ in range(MOST_MENDS):  # one misreading may hide the next
        mends = (mend(source, root) for mend in (_join_words, _brace_names, _end_lines))
        if (mended := next((other for other in mends if other != source), None)) is None:
            break
        source, root = mended, _parser().parse(mended).root_node
    return root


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
