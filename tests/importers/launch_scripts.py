"""Small launch scripts at random. `probe` stands for any program whose answer an import cannot know."""

NAMES = ["A", "B", "C"]
FLAGS = ["--dtype", "--quantization", "--load-format", "--tokenizer-mode"]


class Writer:
    def __init__(self, rng):
        self.rng, self.files = rng, {}

    def pick(self, *choices):
        return self.rng.choice(choices)

    def plain(self):
        return self.pick("x", "y", "x.y", "ab/cd", "X-y", "7", "12")

    def inner(self):
        name, plain = self.pick(*NAMES), self.plain()
        if self.rng.random() < 0.04:
            return self.pick("$(probe)", "`probe`")
        return self.pick(
            plain, plain, f"${name}", f"${{{name}}}", f"${{{name}:-{plain}}}", f"${{{name}-{plain}}}", f"${{{name}:+{plain}}}",
            f"${{{name}:={plain}}}", f"${{{name}%.*}}", f"${{{name}##*/}}", f"${{{name}/x/{plain}}}", f"${{{name}^^}}",
            f"${{{name}:1:2}}", f"${{#{name}}}", f"${{1:-{plain}}}", f"${{2:-${name}}}", "$#", f"$((N {self.pick(*'+-*/%')} 3))",
            f"$(echo {plain})", f'$(basename "${name}")', "${#OPTS[@]}", "${OPTS[1]:-none}",
        )  # fmt: skip

    def word(self):
        inner = self.inner()
        return self.pick(
            inner,
            f'"{inner}"',
            f'"{inner}"',
            f'"{inner} {self.inner()}"',
            f"v{inner}",
            f"'q ${self.plain()}'",
            f'v"{inner}"$B.z',
        )

    def flag(self):
        name = self.pick(*FLAGS)
        return self.pick(
            f'{name} "v{self.inner()}"',
            f"{name} v{self.word()}",
            f'{name}="v{self.inner()}"',
            "--enforce-eager",
        )

    def test(self):
        name, plain = self.pick(*NAMES), self.plain()
        simple = self.pick(
            f'[ "${name}" = {plain} ]', f'[ -n "${{{name}:-}}" ]', f'[ -z "${name}" -o "$B" != x ]', f"[[ ${name} == x* ]]",
            f'[[ ! -z ${name} && "$A" != "x*" ]]', f'test "${name}" != {plain}', '[ "$N" -gt 5 ]', "(( N < 8 ))", "[ $# -eq 0 ]",
            f"[[ ${name} =~ ^(x|y)$ ]]", "[ -f more.env ]", "true", "false", "probe > /dev/null",
        )  # fmt: skip
        return self.pick(simple, simple, f"! {simple}")

    def simple(self):
        name = self.pick(*NAMES)
        return self.pick(
            f"{name}={self.word()}", f"{name}={self.word()}", f"{name}+={self.word()}", f"export {name}={self.word()}", f"export {name}",
            f"export VLLM_{name}={self.word()}", f"unset {name}; {name}=", f"OPTS+=({self.flag()})", f"OPTS=({self.flag()} # why\n{self.flag()})",
            f'MORE="$MORE {self.pick(*FLAGS)} v{self.plain()}"', f"N=$((N + {self.rng.randrange(5)}))", f': "${{{name}:={self.plain()}}}"',
            f"echo {self.word()}", "shift", "set -a", "set +a",
        )  # fmt: skip

    def block(self, depth):
        return "\n".join(self.statement(depth + 1) for _ in range(self.rng.randint(1, 2)))

    def statement(self, depth=0):
        kind = self.pick(
            *["simple"] * (4 + 6 * depth),
            "if",
            "and",
            "case",
            "for",
            "function",
            "subshell",
            "source",
            "while",
        )
        if kind == "simple" or depth > 2:
            return self.simple()
        if kind == "and":
            return f"{self.test()} {self.pick('&&', '||')} {{ {self.simple()}; }}"
        if kind == "source":
            self.files["more.env"] = f"{self.pick(*NAMES)}={self.word()}\nexport VLLM_E={self.word()}\n"
            return self.pick("source ./more.env", '. "$(dirname "$0")/more.env"')
        one, other, name = self.block(depth), self.block(depth), self.pick(*NAMES)
        return {
            "if": f"if {self.test()}; then\n{one}\n{self.pick('else', f'elif {self.test()}; then')}\n{other}\nfi",
            "case": f'case "${name}" in\n x|7) {one}\n;;\n {self.pick("*", "x*", "*/*")}) {other}\n;;\nesac',
            "for": f"for {name} in {self.word()} {self.plain()}; do\n{one}\ndone",
            "function": f"f{depth}() {{\nlocal {name}={self.word()}\n{one}\n{self.test()} && return\n{other}\n}}\nf{depth} {self.word()}",
            "subshell": f"(\n{one}\n)",
            "while": f'while [ $# -gt 0 ]; do\ncase "$1" in x) {name}="$1" ;; *) OPTS+=(--dtype "v$1") ;; esac\nshift\ndone',
        }[kind]

    def script(self):
        head = [
            "#!/bin/bash",
            "N=6 MORE= OPTS=()",
            *(f'{name}="${{{name}:-{self.plain()}}}"' for name in NAMES),
        ]
        body = [self.statement() for _ in range(self.rng.randint(2, 6))]
        words = [self.flag(), '"${OPTS[@]}"', self.pick("$MORE", "${MORE}", '${A:+--dtype "v$A"}')]
        self.rng.shuffle(words)
        line = f'vllm serve "org/m{self.inner()}" ' + self.pick(" ", " \\\n  ").join(words)
        start = self.pick(
            line, f"exec {line}", f"VLLM_P={self.word()} {line}", f"env VLLM_P=1 {line} 2>&1 | cat", f"go() {{ {line}; }}\ngo", f"true && nohup {line} 2> /dev/null &\nwait",
        )  # fmt: skip
        return "\n".join([*head, *body, start, ""])
