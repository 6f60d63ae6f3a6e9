"""Following the statements of a script. Where a test cannot be known, the journey decides."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import pairwise

from tree_sitter import Node

from .. import marks
from . import commands, declarations, programs
from .conditions import Status, Test, negated
from .expansion import Expander
from .journey import Journey, Leave
from .scope import Scope, Value
from .syntax import Word, descendants, parse, statements, text_of, word_of, words_of

MOST_TURNS = 200
_REDIRECTS = ("file_redirect", "heredoc_redirect", "herestring_redirect")
_CHANGES = (
    "variable_assignment",
    "declaration_command",
    "unset_command",
    "function_definition",
    "heredoc_redirect",
    "ERROR",
)


class Interpreter:
    """One shell. Where the text was `pasted`, a line that starts with a flag has only lost its backslash."""

    def __init__(self, scope: Scope, journey: Journey, pasted: bool = False) -> None:
        self.scope, self.journey, self._pasted = scope, journey, pasted
        self.stdin, self.output = marks.unknown("its input"), list[str]()
        self._is_heard = False  # what it prints is used
        self._is_main = True  # the commands are the script's own, and "$@" is as it was given
        self._locals: list[dict[str, tuple[Value | None, bool, bool]]] = []
        self._redirects: dict[int, list[Node]] = defaultdict(list)

    @property
    def expander(self) -> Expander:
        return Expander(
            self.scope, lambda text: self._apart(lambda shell: shell.run_text(text), heard=True)[1]
        )

    def _apart(
        self, run: Callable[["Interpreter"], Status], heard: bool, scope: Scope | None = None
    ) -> tuple[Status, str]:
        child = Interpreter(scope or self.scope.copy(), self.journey, self._pasted and not scope)
        child.stdin, child._redirects = self.stdin, self._redirects
        child._is_heard, child._is_main = heard or self._is_heard, self._is_main and not scope
        try:
            status = run(child)
        except Leave as leave:
            status = leave.status
        return status, "".join(child.output)

    def _subshell(self, run: Callable[["Interpreter"], Status], scope: Scope | None = None) -> Status:
        status, printed = self._apart(run, False, scope)
        self.output.append(printed)
        return status

    def run_script(self, text: str) -> None:
        with suppress(Leave):
            self.run(parse(text))

    def run_text(self, text: str, scope: Scope | None = None) -> Status:
        if scope:
            return self._subshell(lambda shell: shell.run(parse(text)), scope)
        was_main, self._is_main = self._is_main, False
        try:
            return self.run(parse(text))
        finally:
            self._is_main = was_main

    def call(self, function: str, arguments: list[str]) -> Status:
        scope, before = self.scope, (self.scope.arguments, self._is_main)
        scope.arguments, self._is_main = arguments, False
        self._locals.append({})
        try:
            return self.run(scope.functions[function])
        except Leave as leave:
            if leave.kind != "return":
                raise
            return leave.status
        finally:
            scope.arguments, self._is_main = before
            declarations.restore(scope, self._locals.pop())

    def run(self, node: Node) -> Status:
        self.journey.step()
        if redirects := self._redirects.pop(node.id, None):
            return self._redirected(node, redirects)
        return self._plain(node, [])

    def _plain(self, node: Node, more: list[Node]) -> Status:
        """`more` are words of a command that stand after a redirection."""
        is_simple = node.type in ("command", "test_command", "variable_assignment", "declaration_command")
        if node.type == "ERROR" or (is_simple and node.has_error) or any(c.is_missing for c in node.children):
            self.journey.puzzled(
                f"line {node.start_point.row + 1} could not be parsed: {text_of(node).strip()[:50]!r}"
            )
        match node.type:
            case "command":
                return self._command(node, more)
            case "variable_assignment":
                declarations.assign(self.scope, self.expander, node)
                return None if "$(" in text_of(node) else True
            case "declaration_command":
                return declarations.declare(
                    self.scope, self.expander, self.journey, node, self._locals[-1] if self._locals else None
                )
            case "unset_command":
                return declarations.unset(self.scope, self.expander, node)
            case "test_command":
                return Test.of(node, self.scope, self.expander).outcome()
            case "function_definition":
                self.scope.functions[text_of(node.child_by_field_name("name"))] = (
                    node.child_by_field_name("body") or node
                )
                return True
            case "compound_statement" if node.children[0].type == "((":
                found = self.expander.number(text_of(node)[2:-2])
                return None if found is None else found != 0
            case "negated_command":
                return negated(self._all(statements(node)))
            case "subshell":
                return self._subshell(lambda shell: shell._all(statements(node)))
            case "redirected_statement":
                return self._redirect(node)
            case "list":
                return self._list(node)
            case "pipeline":
                return self._pipeline(statements(node), self.stdin)
            case "if_statement" | "elif_clause":
                return self._if([node, *(child for child in node.children if child.type.endswith("_clause"))])
            case "case_statement":
                return self._case(node)
            case "for_statement" | "while_statement" | "c_style_for_statement":
                return self._loop(node)
        return self._all(statements(node))

    def _all(self, nodes: Iterable[Node]) -> Status:
        status: Status = True
        for node in nodes:
            if (after := node.next_sibling) and after.type == "&":
                status = self._subshell(lambda shell: shell.run(node)) or True  # noqa: B023  it runs at once
            else:
                status = self.run(node)
        return status

    def _command(self, node: Node, more: list[Node]) -> Status:
        if self._pasted and text_of(node).startswith("--"):
            return True
        parts, own, scope = [*node.children, *more], {}, self.scope
        following = node.next_named_sibling
        while following and (following.type == "comment" or text_of(following).startswith("--")):
            if self._pasted and following.type != "comment":
                parts += (following.child_by_field_name("body") or following).children
            elif following.type != "comment":
                self.journey.puzzled(
                    f"line {following.start_point.row + 1} starts with a flag, and the line before it has no backslash"
                )
            following = following.next_named_sibling
        ahead = Interpreter(scope.copy(), self.journey)  # each variable in front sees those before it
        while parts and parts[0].type == "variable_assignment":
            if parts[1:] and parts[0].end_byte == parts[1].start_byte and parts[1].type not in _REDIRECTS:
                self.journey.puzzled(f"line {node.start_point.row + 1} could not be parsed")
            name = declarations.assign(ahead.scope, ahead.expander, parts.pop(0))
            own[name] = str(ahead.scope.variables[name])
        written = words_of(part for part in parts if part.type not in _REDIRECTS)
        words = [field for word in written for field in self.expander.fields(word)]
        for redirect in (part for part in parts if part.type == "herestring_redirect"):
            self.stdin = self.expander.text(word_of(*redirect.named_children)) + "\n"
        first = next((part for part in parts if part.type == "command_name"), node)
        return commands.follow(
            self, words, own, (first.start_byte, node.end_byte) if self._is_main and not more else None
        )

    def _redirect(self, node: Node) -> Status:
        """The grammar hangs the redirections of a last command on its whole list."""
        if (body := node.child_by_field_name("body")) is None:
            return True
        last = body
        while last.type in ("list", "pipeline", "negated_command"):
            last = last.named_children[-1]
        self._redirects[last.id] = [child for child in node.children if child.type in _REDIRECTS]
        return self.run(body)

    def _heredoc(self, node: Node) -> str:
        body = next((child for child in node.children if child.type == "heredoc_body"), None)
        if body is None:
            return ""
        word = word_of(body)
        text = " " * body.start_point.column + word.text  # the grammar skips the first line's indent
        if node.children[0].type == "<<-":
            text = re.sub(r"(?m)^\t+", "", word.text)
        is_literal = re.search(r"['\"\\]", text_of(node.children[1]))
        return text if is_literal else self.expander.heredoc(Word(text, word.substitutions))

    def _redirected(self, node: Node, redirects: list[Node]) -> Status:
        target, more, piped, before = (
            None,
            list[Node](),
            list[Node](),
            (self.stdin, self.output, self._is_heard),
        )
        for redirect in redirects:  # it grows by those that stand on a heredoc's line
            if redirect.type == "heredoc_redirect":
                self.stdin = self._heredoc(redirect)
                redirects += redirect.children_by_field_name("redirect")
                more += redirect.children_by_field_name("argument")
                piped += [
                    inner
                    for child in redirect.children
                    if child.type == "pipeline"
                    for inner in statements(child)
                ]
                piped += redirect.children_by_field_name("right")
                continue
            if redirect.type != "file_redirect":
                self.stdin = self.expander.text(word_of(*redirect.named_children)) + "\n"
                continue
            nodes = redirect.children_by_field_name("destination")
            own = 1 + sum(1 for _ in _touching(nodes))
            name, more = self.expander.text(word_of(*nodes[:own])), [*more, *nodes[own:]]
            sign = re.match(r"\d*[<>&|]*", text_of(redirect))[0].removeprefix("1")  # type: ignore[index]
            if sign == "<":
                self.stdin = self.scope.read(name) or marks.unknown(name)
            elif sign in (">", ">>", "&>", "&>>", ">&"):
                target = name, sign.endswith(">>")
        if target or piped:
            self.output, self._is_heard = (
                [],
                bool(piped) or bool(target and re.search(r"\.(ya?ml|env|json|sh)$", target[0])),
            )
        try:
            status = self._plain(node, more)
        finally:
            printed, (self.stdin, self.output, self._is_heard) = "".join(self.output), before
        if target:
            programs.write(self.scope, target[0], printed, append=target[1])
        return self._pipeline(piped, printed) if piped else status

    def _pipeline(self, nodes: Sequence[Node], stdin: str) -> Status:
        before, status = self.stdin, None
        for node in nodes:
            self.stdin = stdin
            status, stdin = self._apart(lambda shell: shell.run(node), heard=node is not nodes[-1])  # noqa: B023
        self.stdin = before
        self.output.append(stdin)
        return status

    def _is_idle(self, nodes: Iterable[Node], depth: int = 0) -> bool:
        """Whether it is all the same to the server if these run. One that exits starts none."""
        for inner in (inner for node in nodes for inner in descendants(node)):
            name = text_of(inner) if inner.type == "command_name" else None
            if (
                inner.type in _CHANGES
                or self._is_heard
                or re.search(
                    r"^\$\{\w+:?=|\.(ya?ml|env|json)\W?$",
                    text_of(inner) if inner.type in ("expansion", "file_redirect") else "",
                )
            ):
                return False
            if name in self.scope.functions:
                if depth > 3 or not self._is_idle([self.scope.functions[str(name)]], depth + 1):
                    return False
            elif (
                name
                and name != "exit"
                and (
                    (name in ("printf", "tee") and "-v" in text_of(inner.parent))
                    or not programs.is_harmless(text_of(inner.parent).split())
                )
            ):
                return False
        return True

    def _holds(self, status: Status, question: Node | str) -> bool:
        return (
            self.journey.decide(question if isinstance(question, str) else text_of(question))
            if status is None
            else status
        )

    def _list(self, node: Node) -> Status:
        left, *_, right = statements(node)
        goes_on = any(child.type == "&&" for child in node.children)
        status = self.run(left)
        if status is None and self._is_idle([right]):
            return None
        return self.run(right) if self._holds(status, left) == goes_on else not goes_on

    def _if(self, clauses: list[Node]) -> Status:
        for at, clause in enumerate(clauses):
            parts = [child for child in clause.children if not child.type.endswith("_clause")]
            then = next((index for index, child in enumerate(parts) if child.type == "then"), 0)
            tests, body = (
                [n for n in side if n.is_named and n.type != "comment"]
                for side in (parts[:then], parts[then:])
            )
            status = self._all(tests)
            if status is None and self._is_idle([*body, *clauses[at + 1 :]]):
                return None
            if self._holds(status, "; ".join(map(text_of, tests))):
                return self._all(body)
        return True

    def _case(self, node: Node) -> Status:
        items = [child for child in node.children if child.type == "case_item"]
        subject = words_of(node.children_by_field_name("value"))[:1]
        value, falls = "".join(map(self.expander.text, subject)), False
        status: Status = True
        for at, item in enumerate(items):
            close = next((index for index, child in enumerate(item.children) if child.type == ")"), 0)
            patterns = words_of(child for child in item.children[:close] if child.type not in ("(", "|"))
            found = [self.expander.matches(value, pattern) for pattern in patterns]
            matched = True if falls or True in found else None if None in found else False
            if matched is None and self._is_idle(items[at:]):
                return None
            if self._holds(matched, f"case {''.join(word.text for word in subject)}"):
                status = self._all(
                    child for child in item.children[close:] if child.is_named and child.type != "comment"
                )
                if not (falls := item.children[-1].type == ";&") and item.children[-1].type != ";;&":
                    break
        return status

    def _loop(self, node: Node) -> Status:
        """One whose turns cannot be counted runs once or never, and what it assigns is then unknown."""
        body, name = node.child_by_field_name("body"), text_of(node.child_by_field_name("variable"))
        tests = [test for test in node.children_by_field_name("condition") if test.is_named]
        given = words_of(node.children_by_field_name("value"))
        values = (
            [field for word in given for field in self.expander.fields(word)]
            if given
            else list(self.scope.arguments)
        )
        for turn in range(MOST_TURNS + 1):
            goes_on: Status = None
            if node.type == "for_statement" and turn < MOST_TURNS:
                if goes_on := bool(values):
                    self.scope.set(name, value := values.pop(0))
                    goes_on = None if marks.reasons(value) else True
            elif node.type == "while_statement" and turn < MOST_TURNS:
                goes_on = self._all(tests) if node.children[0].type == "while" else negated(self._all(tests))
            if body is None or goes_on is False or (goes_on is None and self._is_idle([body])):
                break
            head = text_of(node).partition("\n")[0]
            if not self._holds(goes_on, head):
                break
            try:
                self.run(body)
            except Leave as leave:
                if leave.kind not in ("break", "continue"):
                    raise
                if leave.kind == "break" and goes_on:
                    break
            if goes_on is None:
                declarations.cloud(self.scope, node, f"how often `{head}` turns")
                break
        return True


def _touching(nodes: Sequence[Node]) -> Iterable[Node]:
    """Those after the first that are still part of its word."""
    for before, node in pairwise(nodes):
        if before.end_byte != node.start_byte:
            return
        yield node
