"""What a verdict costs on a simulated 27B server, with the shipped suites of this commit and of the first release.

The scripted server of tests/ answers at once, and says how long each chunk would have taken.

It has 30 tok/s for each stream, 1,500 tok/s of prefill, 8 slots, a context of 40,960 tokens, a boot of 300
s and a drift of 0.3%. It speculates, and does not think. The client's own real time is added. The first
release has no audit and fewer tests.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml
from reference_clock import SHORTEST_ANSWER, SLOTS, TOKENS_PER_SECOND

ROOT = Path(__file__).resolve().parent.parent
RELEASE = "e2b69e4"
PREFILL, BOOT, CONTEXT = 1500, 300, 40_960
STEP = 2.18 / TOKENS_PER_SECOND  # three drafts, of which each is accepted 6 times in 10
SERVER = "import sys; sys.path.insert(0, sys.argv.pop(1)); from scripted.server import main; main()"


def preset(journal: Path) -> dict[str, object]:
    script = {
        "exact": True,
        "step": STEP,
        "prefill": 1 / PREFILL,
        "drift": 0.003,
        "jitter": 0.005,
        "lucky": True,
        "feature_tps": TOKENS_PER_SECOND,  # that test takes real time
        "slots": SLOTS,
    }
    return {
        "model": "reference",
        "launch": {"command": [sys.executable, "-c", SERVER, str(ROOT / "tests"), "serve"]},
        "server": {
            "max-num-seqs": SLOTS,
            "max-model-len": CONTEXT,
            "enable-auto-tool-choice": True,
            "tool-call-parser": "hermes",
            "speculative-config": {"method": "mtp", "num_speculative_tokens": 3},
        },
        "env": {
            f"SCRIPT_{name.upper()}": str(value) for name, value in {**script, "journal": journal}.items()
        },
    }


def unstreamed_seconds(body: dict[str, object]) -> float:
    """Scorings and whole tool calls do not go through the timed client."""
    prompt = body.get("prompt") or json.dumps([body.get("messages"), body.get("tools")]).split()
    assert isinstance(prompt, (list, str))
    return len(prompt) / PREFILL + (SHORTEST_ANSWER if "messages" in body else 1) / TOKENS_PER_SECOND


class Trial:
    """A project with the suites of one tree."""

    def __init__(self, tree: Path, folder: Path) -> None:
        self._folder, self._journal, self._ledger = folder, folder / "journal", folder / "ledger"
        shutil.copytree(tree / "suites", folder / "suites")
        shutil.copy(tree / "conftest.py", folder)
        (folder / "pytest.ini").write_text("[pytest]\naddopts = -p reference_clock\n")
        (folder / "suites" / "presets" / "reference.yaml").write_text(yaml.safe_dump(preset(self._journal)))
        path = os.pathsep.join([str(tree), str(ROOT / "benchmarks")])
        self._env = os.environ | {
            "PYTHONPATH": path,
            "REFERENCE_LEDGER": str(self._ledger),
            "VLLMBENCH_LOCKS": str(folder),
        }
        self._journal.touch()

    def minutes(self, module: str, *args: str) -> tuple[float, int]:
        """Without its boots, and their count. The real time of the whole command counts too."""
        self._ledger.write_text("")
        before, began = len(self._journal.read_text().splitlines()), time.monotonic()
        command = [sys.executable, "-m", module, *args]
        done = subprocess.run(command, cwd=self._folder, env=self._env, capture_output=True, text=True)
        seconds = time.monotonic() - began + sum(map(float, self._ledger.read_text().split()))
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        print(done.stdout.splitlines()[-1], file=sys.stderr)
        entries = [json.loads(line) for line in self._journal.read_text().splitlines()[before:]]
        bodies = [body for entry in entries if (body := entry.get("body") or entry.get("describing"))]
        seconds += sum(unstreamed_seconds(body) for body in bodies if not body.get("stream"))
        return seconds / 60, sum("boot" in entry for entry in entries)

    def row(self) -> list[str]:
        record = self.minutes("pytest_vllmbench.cli", "record", "reference", "--boots", "5")
        gate, _ = self.minutes("pytest", "suites", "--preset", "reference")
        ab = self.minutes(
            "pytest_vllmbench.cli", "ab", "reference", "--set", f"env.SCRIPT_STEP={STEP / 1.05}"
        )
        wholes = (f"{minutes + boots * BOOT / 60:.0f} min, {boots} boots" for minutes, boots in (record, ab))
        return [f"{gate:.1f} min", *wholes]


def main() -> None:
    print("| | A gate run, after its boot | `record --boots 5` | `ab` of a 5% gain |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        released = Path(scratch, "released")
        subprocess.run(["git", "archive", "-o", f"{released}.tar", RELEASE], cwd=ROOT, check=True)
        shutil.unpack_archive(f"{released}.tar", released)
        for name, tree in (("This commit", ROOT), ("The first release", released)):
            row = Trial(tree, Path(tempfile.mkdtemp(dir=scratch))).row()
            print(f"| {name} | {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
