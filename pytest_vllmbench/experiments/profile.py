"""Booting one arm with its profiler on, and profiling a few requests."""

from dataclasses import replace
from pathlib import Path

from ..bench.inquiry.profiling import (
    MOST_TOKENS,
    make_trace_folder,
    profile,
    profiler_settings,
    why_not_profiled,
)
from ..errors import InputError
from ..presets.known_flags import release_of
from ..presets.lint import pinned_release
from ..progress import Say
from ..records.profile import Profile
from ..servers.deployment import Deployment
from ..servers.stack import stack_of
from ..workloads.formulas import request_figures
from ..workloads.synthetic import sized_prompts
from .project import Arm, Project


def profile_arm(project: Project, arm: Arm, folder: Path, concurrency: int, say: Say) -> Profile:
    """Profiles prompts of `workload.prompt_tokens`. The traces and the server's log stay in the folder."""
    plain = arm.preset(project)
    site = project.site(say)
    if why := why_not_profiled(plain):
        raise InputError(f"preset {plain.name}: {why}; profile it yourself, and give the trace to --traces")
    if plain.host in site.ssh:
        raise InputError(f"preset {plain.name}: runs on {plain.host}; run this command there")
    release = pinned_release(plain) or release_of(stack_of(plain, project.root).get("version", ""))
    preset = arm.plus(*profiler_settings(plain, release, make_trace_folder(folder))).preset(project)
    deployment = Deployment(preset, replace(site, kept=project.store.kept), folder / "server.log")
    deployment.start(fresh=True)
    try:
        session, workload = deployment.session, preset.workload
        api = session.api_for(workload.api, force=True)
        tokens = min(workload.prompt_tokens, (session.context_limit or 1 << 20) - 2 * MOST_TOKENS)
        prompts = sized_prompts(session, tokens, concurrency, api, workload.seed)
        waves = [
            [session.request(prompt, MOST_TOKENS, api=api, force=True) for prompt in prompts]
            for _ in range(4)
        ]
        session.ask(waves[0], concurrency)  # the first requests of a boot are slow
        figures = request_figures(session.ask(waves[1], concurrency), 0).values
        if "chunk_gap_ms" in figures:
            say(f"{arm}: with the profiler off, a decode step takes {figures['chunk_gap_ms']:.3g} ms")
        return profile(session, waves[2:], folder)
    finally:
        deployment.stop()
