"""The commands that boot servers: record, ab, sweep and bisect."""

import argparse
from collections.abc import Sequence

from ..errors import InputError
from ..experiments import bisect as bisecting
from ..experiments import log as logbook
from ..experiments.ab import EXIT_CODES, Outcome, Question, run_ab
from ..experiments.sweep import Sweep, axis, points_of, setting
from ..experiments.trials import Arm, Lab, Project
from ..gate import abba, recording
from ..gate.baseline import ENOUGH_BOOTS, read_baselines
from ..presets.expectations import check_metric
from ..reports.tables import aligned, number
from .common import Arguments, Commands, add_set, command, find_project, say, warn
from .logbook import point_out_dead_ends

_EPILOG = "Arguments after -- go to pytest. After an interruption, the same command resumes."
_CODES = (
    "Exit codes: " + ", ".join(f"{code} {verdict}" for verdict, code in EXIT_CODES.items()) + ", 2 bad input."
)


def _question(arguments: Arguments) -> Question:
    try:
        check_metric(arguments.metric)
    except ValueError as error:
        raise InputError(f"--metric: {error}") from None
    return Question(
        arguments.metric, arguments.test, arguments.margin / 100, getattr(arguments, "max_boots", abba.BLOCK)
    )


def _settings(given: Sequence[str]) -> tuple[str, ...]:
    return tuple(setting(*text.split("=", 1)) if "=" in text else text for text in given)


def _lab(project: Project, arguments: Arguments, arms: Sequence[Arm]) -> Lab:
    plan = [arguments.run.__name__, [(arm.name, arm.preset(project).settings) for arm in arms]]
    return Lab(project, arguments.pytest_args, plan, warn, arguments.fresh and not arguments.dry_run)


def _write(lab: Lab, arguments: Arguments, a: Arm, b: Arm, outcome: Outcome) -> None:
    presets = a.preset(lab.project), b.preset(lab.project)
    logbook.write_entry(lab, arguments.run.__name__, *presets, arguments.metric, outcome, arguments.note)


def record(arguments: Arguments) -> int:
    """Record a preset's baseline over several boots.

    The baseline is written once, at the end, and only if every boot passed.
    """
    project, arm = find_project(), Arm(arguments.name, _settings(arguments.set))
    preset, lab = arm.preset(project), _lab(project, arguments, [arm])
    read_baselines(project.baselines, preset.name)  # a damaged file should not cost five boots
    if arguments.boots < 1:
        raise InputError("--boots: must be at least 1")
    if arguments.dry_run:
        say(f"would boot {arm} {arguments.boots} times")
        return 0
    lab.planned, boots = arguments.boots, []
    for _ in range(arguments.boots):
        boots.append(lab.boot(arm, "full"))
        if failed := boots[-1].failure():
            lab.finish()
            say(
                f"{failed.key} failed: {failed.message}\n{preset.name}: {boots[-1].verdict}. Nothing was recorded; see {lab.evidence}"
            )
            return 1
    scope = recording.Scope(
        bool(lab.last_run and lab.last_run.partial), [project.library.folder.parent, project.root]
    )
    notes = recording.record(project.baselines, boots, preset.gate, extend=arguments.extend, scope=scope)
    lab.finish()
    say("\n".join(notes))
    return 0


def ab(arguments: Arguments) -> int:
    """Is B better than A? Boots both in ABBA order, and gives one verdict."""
    if not arguments.b and not arguments.set:
        raise InputError("name a second preset, or give the change with --set KEY=VALUE")
    project, question = find_project(), _question(arguments)
    a, b = Arm(arguments.a), Arm(arguments.b or arguments.a, _settings(arguments.set))
    lab = _lab(project, arguments, [a, b])
    point_out_dead_ends(project, a, [b])
    if arguments.dry_run:
        say(
            f"A: {a}\nB: {b}\nwould take {min(abba.FIRST_LOOK, question.max_boots)} to {question.max_boots} boots; 2 if B is broken"
        )
        return 0
    lab.planned = question.max_boots
    outcome = run_ab(lab, a, b, question)
    _write(lab, arguments, a, b, outcome)
    lab.finish()
    say(
        f"A: {a}\nB: {b}\nevidence from {lab.boots} boots: {lab.evidence}\n{outcome.verdict}: {outcome.reason}"
    )
    return EXIT_CODES[outcome.verdict]


def sweep(arguments: Arguments) -> int:
    """Try many values of some keys, and confirm the best on fresh boots."""
    project, question, base = (
        find_project(),
        _question(arguments),
        Arm(arguments.name, _settings(arguments.set)),
    )
    points = points_of([axis(text) for text in arguments.vary], grid=not arguments.one_at_a_time)
    lab = _lab(project, arguments, [base, *(base.plus(*point) for point in points)])
    search = Sweep(lab, base, points, question)
    point_out_dead_ends(project, base, [point.arm for point in search.points[1:]])
    if arguments.dry_run:
        say("\n".join(point.label for point in search.points))
        say(f"would take {len(search.points) + 1} to {lab.planned} boots for {len(search.points)} points")
        return 0
    challenger = search.run()
    rows = [["point", question.metric, "ttft_ms", "front", "boots", "verdict", ""]]
    for point in search.points:
        outcome = point.outcome or Outcome("base", "")
        if point.outcome:
            outcome.version = search.base.boots[0].identity.get("version")
            _write(lab, arguments, base, point.arm, outcome)
        figures = [number(value) if value else "" for value in (point.value, point.latency_ms)]
        rows.append(
            [
                point.label,
                *figures,
                "*" * point.on_front,
                str(len(point.boots)),
                outcome.verdict,
                outcome.reason.split("\n")[0][:110],
            ]
        )
    lab.finish()
    say("\n".join(aligned(rows, right=(1, 2, 4))))
    say(
        f"(front: no valid point is better in both {question.metric} and ttft_ms)\nevidence from {lab.boots} boots: {lab.evidence}"
    )
    if challenger and challenger.outcome:
        say(f"{challenger.outcome.verdict}: {challenger.label}: {challenger.outcome.reason}")
        return EXIT_CODES[challenger.outcome.verdict]
    say(f"no-win: no valid point beat {base} as it is")
    return EXIT_CODES["no-win"]


def bisect(arguments: Arguments) -> int:
    """Find the settings, or the first version, that make a good preset bad."""
    if bool(arguments.bad) == bool(arguments.over):
        raise InputError(
            "name a bad preset, or give ordered values with --over KEY=good,...,bad; one of the two"
        )
    project, question, good = find_project(), _question(arguments), Arm(arguments.good)
    ordered = axis(arguments.over) if arguments.over else []
    ends = [good.plus(value) for value in ordered] or [good, Arm(arguments.bad)]
    count = (
        len(ordered) - 1 if ordered else len(bisecting.differences(*(arm.preset(project) for arm in ends)))
    )
    if not count:
        raise InputError(
            "the two ends have the same model, flags, env and launcher, so there is nothing to bisect"
        )
    lab = _lab(project, arguments, ends)
    lab.planned = bisecting.most_boots(count)
    if arguments.dry_run:
        say(
            f"{count} candidates; would take up to {lab.planned} boots for one culprit, and about {lab.planned - 2} more for each other"
        )
        return 0
    if ordered:
        symptom, last_good, first_bad = bisecting.bisect_ordered(lab, good, ordered, question)
        before, after = ends[last_good], ends[first_bad]
        skipped = (
            f"; these did not boot, and could be it too: {', '.join(ordered[last_good + 1 : first_bad])}"
        )
        finding = f"first bad: {ordered[first_bad]} (last good: {ordered[last_good]}){skipped if first_bad - last_good > 1 else ''}"
    else:
        symptom, culprits = bisecting.bisect_settings(lab, good, ends[1], question)
        before, after = good, good.plus(*culprits)
        finding = f"{'culprit' if len(culprits) == 1 else 'culprits, only together'}: {' '.join(culprits)}"
    _write(lab, arguments, before, after, Outcome(symptom.kind, symptom.description, {"boots": lab.boots}))
    lab.finish()
    say(f"{symptom.kind}: {symptom.description}\nevidence from {lab.boots} boots: {lab.evidence}\n{finding}")
    return 0


def _add_question(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--metric", default="decode_tps", help="the one metric that decides (default: decode_tps)"
    )
    parser.add_argument(
        "--test", default="", metavar="TEXT", help="take the metric only from tests with this in their name"
    )
    parser.add_argument(
        "--margin",
        type=float,
        default=100 * abba.MARGIN,
        metavar="PERCENT",
        help="the least change that counts (default: 2)",
    )
    parser.add_argument("--note", default="", help="a remark for the log")


def register(commands: Commands) -> None:
    recorder, comparer = (
        command(commands, "record", record, epilog=_EPILOG),
        command(commands, "ab", ab, epilog=f"{_EPILOG} {_CODES}"),
    )
    sweeper, bisector = (
        command(commands, "sweep", sweep, epilog=f"{_EPILOG} {_CODES}"),
        command(commands, "bisect", bisect, epilog=_EPILOG),
    )
    for parser in (recorder, sweeper):
        parser.add_argument("name", metavar="NAME")
        add_set(parser)
    recorder.add_argument(
        "--boots", type=int, default=ENOUGH_BOOTS, help="default: 5; fewer makes it provisional"
    )
    recorder.add_argument(
        "--extend", action="store_true", help="add the boots to the baseline, rather than replace it"
    )
    comparer.add_argument("a", metavar="A", help="the control")
    comparer.add_argument("b", metavar="B", nargs="?", help="default: A, with the changes of --set")
    add_set(comparer, "change a key in B")
    sweeper.add_argument(
        "--vary",
        action="append",
        required=True,
        metavar="KEY=a,b,c",
        help="a dotted key, a flag, an ENV_NAME, `image` or `vllm`; repeatable",
    )
    sweeper.add_argument(
        "--one-at-a-time", action="store_true", help="vary each key alone, rather than as a grid"
    )
    bisector.add_argument("good", metavar="GOOD")
    bisector.add_argument("bad", metavar="BAD", nargs="?")
    bisector.add_argument(
        "--over", metavar="KEY=good,...,bad", help="ordered values, such as image=... or vllm=..."
    )
    for parser in (comparer, sweeper, bisector):
        _add_question(parser)
    for parser in (comparer, sweeper):
        parser.add_argument(
            "--max-boots",
            type=int,
            default=16,
            metavar="N",
            help="the budget of an A/B, in fours (default: 16)",
        )
    for parser in (recorder, comparer, sweeper, bisector):
        parser.add_argument("--dry-run", action="store_true", help="count the boots, and start none")
        parser.add_argument(
            "--fresh", action="store_true", help="do not reuse the boots of an interrupted try"
        )
