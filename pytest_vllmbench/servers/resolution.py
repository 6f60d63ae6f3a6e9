"""What `launch.requirements` stand for today: which release, which commit, and which bytes of a local file."""

import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

import msgspec
from msgspec import Struct
from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import InvalidVersion, Version

from ..errors import InputError, ServerError
from ..presets.releases import commit_in, distribution_in, name_in
from ..presets.schema import Launch
from .contents import digest_of_file, digest_of_project
from .uv import Uv, UvFailed

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

COMMIT_WHEELS = "https://wheels.vllm.ai/{commit}"
MOST_VERSIONS = 200
_ARCHIVES = (".whl", ".tar.gz", ".zip")


class Build(Struct, frozen=True):
    """The package that one requirement resolves to."""

    name: str
    version: str
    url: str
    mark: str  # its commit, or the hashes of its files
    from_own_index: bool = False  # it is a vLLM that pip's own sources must not stand in for


def local_path(requirement: str, root: Path) -> Path | None:
    """Gives the file or folder that a requirement names, if it names one."""
    place = re.sub(r"^[\w.-]+(\[.*?\])?\s*@\s*|(\[[\w,. -]*\])?(\s*;.*)?$", "", requirement.strip())
    if place.startswith("file:"):
        return Path(unquote(urlsplit(place).path))
    is_path = "/" in place or place.startswith(".") or place.endswith(_ARCHIVES)
    return root / os.path.expanduser(place) if is_path and "://" not in place else None


def local_contents(requirements: Sequence[str], root: Path) -> list[str]:
    """Gives a digest for each requirement that is a file or a folder."""
    digests = []
    for requirement in requirements:
        if (path := local_path(requirement, root)) is None:
            continue
        if not path.exists():
            raise ServerError(f"{path} does not exist; build it, or correct the path")
        digests.append(digest_of_project(path) if path.is_dir() else digest_of_file(path))
    return digests


def _builds_in(lock: str) -> Iterator[Build]:
    for package in tomllib.loads(lock).get("packages", ()):
        files = [*package.get("wheels", ()), *filter(None, map(package.get, ("sdist", "archive")))]
        url = files[0].get("url") or files[0].get("path", "") if files else ""
        hashes = " ".join(value for file in files for value in file.get("hashes", {}).values())
        mark = package.get("vcs", {}).get("commit-id") or hashes
        yield Build(package["name"], package.get("version", ""), url, mark)


def _compile(uv: Uv, requirements: Sequence[str], index: str | None, patient: bool) -> list[Build]:
    """Resolves the requirements without their dependencies, on one `index` alone if that is given."""
    with tempfile.TemporaryDirectory() as scratch:
        wanted = Path(scratch, "requirements.in")
        wanted.write_text("\n".join(requirements), "utf-8")
        lock = Path(scratch, "pylock.toml")
        command = [
            "pip",
            "compile",
            "--quiet",
            "--no-deps",
            "--python",
            uv.python,
            str(wanted),
            "-o",
            str(lock),
        ]
        command += [f"--refresh-package={name}" for name in map(name_in, requirements) if name]
        if index:
            uv.run([*command, "--no-config", "--prerelease=allow", "--default-index", index], patient)
        else:
            uv.run_with_sources(command, patient)
        return list(_builds_in(lock.read_text("utf-8")))


def builds_of(uv: Uv, requirement: str, index: str | None = None, patient: bool = True) -> Iterator[Build]:
    """Gives each version that meets a requirement such as `vllm>=0.30`, newest first."""
    wanted = Requirement(requirement)
    for _ in range(MOST_VERSIONS):
        try:
            (build,) = _compile(uv, [str(wanted)], index, patient)
        except UvFailed as failure:
            if failure.found_nothing and not (index and failure.is_offline):
                return
            raise
        yield build
        wanted.specifier &= f"!={build.version}"


def releases_between(uv: Uv, first: str, last: str) -> list[str]:
    """Gives the releases of vLLM that its sources have, from `first` to `last`, in either direction."""
    try:
        ends = [Version(first), Version(last)]
    except InvalidVersion:
        raise InputError(f"vllm={first}..{last}: needs two releases; list commits with commas") from None
    name = distribution_in(uv.launch.requirements or ())
    wanted = f"{name}>={min(ends)},<={max(ends)}"
    own_index = uv.launch.extra_index if name == "vllm" else None
    releases = {Version(build.version).public for build in builds_of(uv, wanted)}
    with suppress(UvFailed):  # the ends show whether enough was found
        releases |= (
            {Version(build.version).public for build in builds_of(uv, wanted, own_index)}
            if own_index
            else set()
        )
    for end in (end for end in ends if end not in map(Version, releases)):
        raise InputError(f"vllm={first}..{last}: no source has {name} {end} for this machine")
    return sorted(releases, key=Version, reverse=ends[0] > ends[1])


def is_of_commit(version: str, commit: str) -> bool:
    named = re.search(r"\+(?:.*\.)?g([0-9a-f]{7,40})", version)
    return bool(named and (commit.startswith(named[1]) or named[1].startswith(commit)))


def _of_commit(uv: Uv, commit: str, patient: bool) -> Build:
    """Finds the wheel of a commit in `launch.extra_index`, or else in vLLM's own index for it."""
    indexes = [uv.launch.extra_index] if uv.launch.extra_index else []
    if len(commit) == 40:
        indexes.append(COMMIT_WHEELS.format(commit=commit))
    reasons = []
    for index in indexes:
        others = []
        try:
            for build in builds_of(uv, "vllm", index, patient):
                if is_of_commit(build.version, commit):
                    return build
                others.append(build.version)
            reasons.append(f"{index} has {', '.join(others[:3]) or 'no vLLM for this machine'}")
        except UvFailed as failure:
            reasons.append(f"{index}: {failure}")
    fix = "check the commit" if len(commit) == 40 else "give all 40 digits"
    raise UvFailed("\n".join([f"no wheel's version names the commit {commit}; {fix}", *reasons]))


def is_pinned(requirement: str) -> bool:
    """Tells whether it means the same tomorrow, as one release or one commit does."""
    return bool(re.search(r"==\s*[^*\s,;]+\s*(;|$)|@[0-9a-f]{40}|\.whl\b", requirement))


def _vllm_from_own_index(uv: Uv, requirement: str, patient: bool) -> Build | None:
    """Finds a vLLM that is meant to come from an index of its own. Among all sources, PyPI's would win."""
    if commit := commit_in(requirement):
        return _of_commit(uv, commit, patient)
    index = uv.launch.extra_index
    with suppress(InvalidRequirement):
        if not index or name_in(requirement) != "vllm" or Requirement(requirement).url:
            return None
        try:
            build = next(builds_of(uv, requirement, index, patient), None)
        except UvFailed:
            if is_pinned(requirement):
                return None
            raise
        if build is None and (commit := next(iter(re.findall(r"/([0-9a-f]{40})\b", index)), None)):
            raise UvFailed(f"{index} is the index of commit {commit[:9]}, and has no {requirement}")
        return build
    return None


def remote_requirements(launch: Launch, root: Path) -> list[str]:
    """Gives the requirements and overrides that only an index or a repository can resolve."""
    overridden = set(filter(None, map(name_in, launch.overrides)))
    lines = [line for line in launch.requirements or () if name_in(line) not in overridden]
    return [line for line in [*lines, *launch.overrides] if not local_path(line, root)]


def resolve(uv: Uv, patient: bool) -> list[Build]:
    builds = []
    usual = []
    for requirement in remote_requirements(uv.launch, uv.root):
        if build := _vllm_from_own_index(uv, requirement, patient):
            builds.append(msgspec.structs.replace(build, from_own_index=True))
        else:
            usual.append(requirement)
    return [*builds, *(_compile(uv, usual, None, patient) if usual else ())]
