"""The commands that boot servers: record, ab, sweep and bisect."""

import argparse
import os
import re
from collections.abc import Callable, Sequence
from functools import wraps
from math import inf

from ..errors import InputError, suggest
from ..experiments import bisect as bisecting
from ..experiments import log as logbook
from ..experiments.ab import EXIT_CODES, Goal, run_ab
from ..experiments.outcome import Outcome
from ..experiments.project import Arm, Project
from ..experiments.record import take_boots
from ..experiments.sweep import Point, Sweep, axis, points_of, settings
from ..experiments.trials import OutOfTime, Trials
from ..gate import recording
from ..gate.baseline import ENOUGH_BOOTS, of_machine, read_baselines
from ..presets.changes import require_delivery
from ..presets.library import with_variables
from ..presets.patches import read_patches
from ..records import catalog
from ..records.results import PresetResult
from ..records.schedule import Schedule, parse_duration, spoken
from ..records.verdicts import Verdict
from ..reports import terminal
from ..reports.markdown import pasteable
from ..reports.plan import plan_table
from ..reports.tables import CATCHES, aligned, baseline_rows
from ..servers.patch_check import check_patches
from ..servers.resolution import releases_between
from ..servers.uv import Uv
from ..stats.estimate import BLOCK, FIRST_LOOK
from ..stats.thresholds import MARGIN
from .common import (
    Arguments,
    Commands,
    add_boot_options,
    add_patch,
    add_set,
    command,
    find_project,
    patch_settings,
    say,
    warn,
)
from .logbook import point_out_dead_ends
from .outcomes import end_ab, end_sweep

_EPILOG = "Arguments after -- go to pytest. After an interruption, the same command resumes."
_CODES = (
    "Exit codes: " + ", ".join(f"{code} {verdict}" for verdict, code in EXIT_CODES.items()) + ", 2 bad input."
)


def _is_recorded_by_a_test(project: Project, name: str) -> bool:
    sources = (path.read_bytes() for path in project.library.folder.parent.glob("*.py"))
    quoted = [f"{quote}{name}{quote}".encode() for quote in "\"'"]
    return any(word in source for source in sources for word in quoted) or any(
        name in entry.own for entry in project.store.history([])
    )


def _goal(project: Project, arguments: Arguments) -> Goal:
    try:
        name = catalog.check_metric(arguments.metric)
    except ValueError as error:
        raise InputError(f"--metric: {error}") from None
    stem, _, last = name.rpartition(".")
    if not catalog.definition(name) and not _is_recorded_by_a_test(
        project, stem if last in catalog.STATISTICS else name
    ):
        raise InputError(
            f"--metric: unknown metric '{name}'; {suggest(name, catalog.METRICS)}. If a test records it, run that test once first"
        )
    return Goal(name, arguments.test, arguments.margin / 100, getattr(arguments, "max_boots", BLOCK))


def _trials(project: Project, arguments: Arguments, arms: Sequence[Arm]) -> Trials:
    """Refuses, before any boot, a change that would not be the one that is measured."""
    presets = [arm.preset(project) for arm in arms]
    for arm, preset in zip(arms, presets, strict=True):
        require_delivery(presets[0], preset)
        for at in range(len(arm.overrides)) if preset.launch.url and arm is not arms[0] else ():
            if arm.overrides[at] not in arms[0].overrides:
                require_delivery(
                    Arm(arm.name, arm.overrides[:at] + arm.overrides[at + 1 :]).preset(project), preset
                )
        if (
            not arguments.dry_run
            and (arm is arms[0] or preset.launch != presets[0].launch)
            and len(arms) <= 2
        ):
            check_patches(preset, project.site(warn))
        read_patches(preset, project.root)
    purpose = [
        arguments.run.__name__,
        [(arm.name, preset.settings) for arm, preset in zip(arms, presets, strict=True)],
    ]
    budget = inf if arguments.budget is None else parse_duration(arguments.budget, "--budget")
    return Trials(
        project, arguments.pytest_args, purpose, warn, arguments.fresh and not arguments.dry_run, budget
    )


def _takes(plan: Schedule, least: int, most: int, arms: int) -> str:
    """Quality runs in only one boot of each of the `arms`."""
    whole, brief = plan.seconds(), plan.seconds(quality=False)
    low, high = (spoken(min(count, arms) * whole + max(0, count - arms) * brief) for count in (least, most))
    return f"{least} to {most} boots, in {low} to {high}" if least < most else f"{most} boots, in {high}"


def _announce(arguments: Arguments, plan: Schedule, takes: str) -> bool:
    """Prints the plan, and tells whether to go on."""
    (say if arguments.dry_run else warn)(
        "\n".join(
            [
                *plan_table(plan),
                f"this would take {takes}" if arguments.dry_run else f"this should take {takes}",
            ]
        )
    )
    return not arguments.dry_run


def _recording_takes(plan: Schedule, boots: int) -> str:
    return f"{boots} boots, in {spoken(boots * plan.seconds(recording=True))}"


def _ab_takes(plan: Schedule, most: int) -> str:
    """With a baseline of five boots the drift is known, and fewer boots tell."""
    return _takes(plan, BLOCK if plan.boots >= ENOUGH_BOOTS else min(FIRST_LOOK, most), most, 2)


def _within_its_budget(run: Callable[[Arguments], int]) -> Callable[[Arguments], int]:
    @wraps(run)
    def call(arguments: Arguments) -> int:
        try:
            return run(arguments)
        except OutOfTime as why:
            say(f"{Verdict.INCONCLUSIVE}: {why}; the same command goes on from there")
            return EXIT_CODES[Verdict.INCONCLUSIVE]

    return call


def plan(arguments: Arguments) -> None:
    """List a preset's tests with the time that each should take. Nothing is booted."""
    project, arm = find_project(arguments.pytest_args), Arm(arguments.name, settings(arguments.set))
    arm.preset(project)
    found = Trials(project, arguments.pytest_args, None, warn).schedule(arm)
    totals = [
        ["a gate run:", spoken(found.seconds())],
        ["record:", _recording_takes(found, ENOUGH_BOOTS)],
        ["ab:", _ab_takes(found, Goal.max_boots)],
    ]
    say("\n".join([*plan_table(found), "", *aligned(totals)]))


def _write(trials: Trials, arguments: Arguments, a: Arm, b: Arm, outcome: Outcome) -> None:
    presets = a.preset(trials.project), b.preset(trials.project)
    logbook.write_entry(trials, arguments.run.__name__, *presets, arguments.metric, outcome, arguments.note)


def record(arguments: Arguments) -> int:
    """Record a preset's baseline over several boots.

    The baseline is written once, at the end, and only if every boot passed.
    """
    project, arm = find_project(arguments.pytest_args), Arm(arguments.name, settings(arguments.set))
    preset, trials = arm.preset(project), _trials(project, arguments, [arm])
    recorded = read_baselines(project.baselines, preset.name)  # a damaged file should not cost five boots
    if arguments.boots < 1:
        raise InputError("--boots: must be at least 1")
    if not _announce(
        arguments, schedule := trials.schedule(arm), _recording_takes(schedule, arguments.boots)
    ):
        return 0

    summaries = terminal.BootSummaries()

    def review(result: PresetResult) -> None:
        say(summaries.text(result))
        old = of_machine(recorded, result.machine)
        recording.rehearse(
            project.baselines, old, result, preset, extend=arguments.extend, prune=arguments.prune
        )

    boots = trials.run(lambda: take_boots(trials, arm, arguments.boots, review, arguments.extend))
    if boots[0].verdict.fails:
        trials.finish()
        say(f"{preset.name}: {boots[0].verdict}. Nothing was recorded; see {trials.evidence}")
        return 1
    try:
        baseline, notes = recording.record(
            project.baselines, boots, preset, extend=arguments.extend, prune=arguments.prune
        )
    except recording.Unrecordable:
        trials.finish()
        raise
    trials.finish()
    table = pasteable(baseline_rows(baseline, preset), right=(2, 3, 4))
    say("\n\n".join([f"What the gate will catch ({CATCHES}):", table, "\n".join(notes)]))
    return 0


@_within_its_budget
def ab(arguments: Arguments) -> int:
    """Is B better than A? Boots both in ABBA order, and gives one verdict."""
    if not (arguments.b or arguments.set or arguments.set_a or arguments.patch):
        raise InputError("name a second preset, or give the change with --set KEY=VALUE or --patch FILE")
    project = find_project(arguments.pytest_args)
    goal = _goal(project, arguments)
    a, b = (
        Arm(arguments.a, settings(arguments.set_a)),
        Arm(
            arguments.b or arguments.a, (*settings(arguments.set), *patch_settings(project, arguments.patch))
        ),
    )
    for setting in patch_settings(project, arguments.patch):
        if (name := setting.partition("=")[2]) in Arm(b.name).preset(project).launch.patches:
            raise InputError(f"--patch: {name} is already in the launch.patches of {b.name}")
    trials = _trials(project, arguments, [a, b])
    point_out_dead_ends(project, a, [b])
    if arguments.dry_run:
        say(f"A: {a}\nB: {b}")
    if not _announce(
        arguments,
        schedule := trials.schedule(a),
        f"{_ab_takes(schedule, goal.max_boots)}; 2 boots if B is broken",
    ):
        return 0
    trials.planned = goal.max_boots
    outcome = trials.run(lambda: run_ab(trials, a, b, goal))
    _write(trials, arguments, a, b, outcome)
    trials.finish()
    end_ab(trials, a, b, goal, outcome, arguments.command_line)
    return EXIT_CODES[outcome.verdict]


@_within_its_budget
def sweep(arguments: Arguments) -> int:
    """Try many values of some keys, and confirm the best on fresh boots."""
    project = find_project(arguments.pytest_args)
    goal, base = _goal(project, arguments), Arm(arguments.name, settings(arguments.set))
    points = points_of([axis(text) for text in arguments.vary], grid=not arguments.one_at_a_time)
    trials = _trials(project, arguments, [base, *(base.plus(*point) for point in points)])
    search = Sweep(trials, base, points, goal)
    point_out_dead_ends(project, base, [point.arm for point in search.points[1:]])
    if arguments.dry_run:
        say("\n".join(point.label for point in search.points))
    points_count = len(search.points)
    schedule = trials.schedule(base)
    if not _announce(
        arguments,
        schedule,
        f"{_takes(schedule, points_count + 1, trials.planned, points_count + 1)} for {points_count} points",
    ):
        return 0

    def screen() -> tuple[Sweep, Point | None]:
        return (fresh := Sweep(trials, base, points, goal)), fresh.run()

    search, challenger = trials.run(screen)
    for point in search.points:
        if outcome := point.outcome:
            outcome.version = search.base.boots[0].identity.get("version")
            _write(trials, arguments, base, point.arm, outcome)
    trials.finish()
    return EXIT_CODES[end_sweep(trials, search, goal, challenger, arguments.command_line)]


def _ordered(project: Project, good: Arm, over: str) -> list[str]:
    """Gives a setting for each value of `--over`. `vllm=A..B` stands for each release from A to B."""
    ends = re.fullmatch(r"(?:vllm|version)=([^,]+?)\.\.([^,]+)", over)
    if not ends:
        return axis(over)
    launch = with_variables(good.plus(f"vllm={ends[1]}").preset(project), os.environ).launch
    return [f"vllm={release}" for release in releases_between(Uv(launch, project.root, warn), *ends.groups())]


@_within_its_budget
def bisect(arguments: Arguments) -> int:
    """Find the settings, or the first version, that make a good preset bad."""
    if bool(arguments.bad) == bool(arguments.over):
        raise InputError(
            "name a bad preset, or give ordered values with --over KEY=good,...,bad; one of the two"
        )
    project = find_project(arguments.pytest_args)
    goal, good = _goal(project, arguments), Arm(arguments.good)
    ordered = _ordered(project, good, arguments.over) if arguments.over else []
    ends = [good.plus(value) for value in ordered] or [good, Arm(arguments.bad)]
    count = (
        len(ordered) - 1 if ordered else len(bisecting.differences(*(arm.preset(project) for arm in ends)))
    )
    if not count:
        raise InputError(
            "the two ends have the same model, flags, env and launcher, so there is nothing to bisect"
        )
    trials = _trials(project, arguments, ends)
    trials.planned = bisecting.most_boots(count)
    schedule = trials.schedule(good)
    takes = f"up to {_takes(schedule, trials.planned, trials.planned, trials.planned)} for one culprit among {count} candidates"
    if not _announce(
        arguments, schedule, f"{takes}, and about {trials.planned - 3} more boots for each other"
    ):
        return 0
    if ordered:
        symptom, last_good, first_bad = trials.run(
            lambda: bisecting.bisect_ordered(trials, good, ordered, goal)
        )
        before, after = ends[last_good], ends[first_bad]
        skipped = (
            f"; these did not boot, and could be it too: {', '.join(ordered[last_good + 1 : first_bad])}"
        )
        finding = f"first bad: {ordered[first_bad]} (last good: {ordered[last_good]}){skipped if first_bad - last_good > 1 else ''}"
    else:
        symptom, culprits = trials.run(lambda: bisecting.bisect_settings(trials, good, ends[1], goal))
        before, after = good, good.plus(*culprits)
        finding = f"{'culprit' if len(culprits) == 1 else 'culprits, only together'}: {' '.join(culprits)}"
    outcome = symptom.outcome
    outcome.numbers["boots"] = trials.boots
    _write(trials, arguments, before, after, outcome)
    trials.finish()
    say(
        f"{outcome.verdict}: {outcome.reason}\nevidence from {trials.boots} boots: {trials.evidence}\n{finding}"
    )
    return 0


def _add_goal(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--metric", default="decode_tps", help="the one metric that decides (default: decode_tps)"
    )
    parser.add_argument(
        "--test", default="", metavar="TEXT", help="take the metric only from tests with this in their name"
    )
    parser.add_argument(
        "--margin",
        type=float,
        default=100 * MARGIN,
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
    for parser in (
        command(commands, "plan", plan, epilog="Arguments after -- go to pytest."),
        recorder,
        sweeper,
    ):
        parser.add_argument("name", metavar="NAME")
        add_set(parser)
    recorder.add_argument(
        "--boots", type=int, default=ENOUGH_BOOTS, help="default: 5; fewer makes it provisional"
    )
    recorder.add_argument(
        "--extend", action="store_true", help="add the boots to the baseline, rather than replace it"
    )
    recorder.add_argument("--prune", action="store_true", help="drop the entries that no test measured")
    comparer.add_argument("a", metavar="A", help="the control")
    comparer.add_argument("b", metavar="B", nargs="?", help="default: A, with the changes of --set")
    add_set(comparer, "change a key in B")
    add_patch(comparer, "apply a patch to B's vLLM")
    comparer.add_argument(
        "--set-a",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="change a key in A alone; repeatable",
    )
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
        "--over",
        metavar="KEY=good,...,bad",
        help="ordered values, such as image=a,b,c; or vllm=A..B for each release between two",
    )
    for parser in (comparer, sweeper, bisector):
        _add_goal(parser)
    for parser in (comparer, sweeper):
        parser.add_argument(
            "--max-boots",
            type=int,
            default=Goal.max_boots,
            metavar="N",
            help="the budget of an A/B, in fours (default: %(default)s)",
        )
    for parser in (recorder, comparer, sweeper, bisector):
        add_boot_options(parser)
