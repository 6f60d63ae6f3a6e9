"""An identity is what ran, as flat pairs of texts. This module says how two of them differ."""

from .description import FEATURE
from .verdicts import Word

Identity = dict[str, str]

BOOT = "boot."
PATCH = "patch."
PACKAGE = "package."
BUILD = "build."
LIVE = "live."
SHELL = "shell."  # switches that a launched server inherits, beside those under env.
FILE = "file."
CONFIG = "config."
BACKEND = "backend."
WARNING = "warning."
SEEN = "seen"  # lists the parts that were looked at; an older identity has none


class Part(Word):
    """A part of an identity that cannot be seen of every server."""

    PACKAGES = "packages"
    COMMAND = "command"
    VARIABLES = "variables"
    FILES = "files"
    LOG = "log"


# The first prefix that fits a key gives its part.
_PARTS = {
    PACKAGE: Part.PACKAGES,
    BUILD: Part.PACKAGES,
    f"{LIVE}env.": Part.VARIABLES,
    SHELL: Part.VARIABLES,
    LIVE: Part.COMMAND,
    FILE: Part.FILES,
    CONFIG: Part.LOG,
    BACKEND: Part.LOG,
    WARNING: Part.LOG,
}
_IN_WORDS = {
    Part.PACKAGES: "packages",
    Part.COMMAND: "live command line",
    Part.VARIABLES: "live variables",
    Part.FILES: "launcher",
    Part.LOG: "logged config",
}
_NEW_WARNING = "new warning: "
_OBSERVED = (BOOT, FEATURE, SHELL, CONFIG, BACKEND, WARNING, _NEW_WARNING)
_AFTER_THE_SETTINGS = (PACKAGE, BACKEND, BOOT, SHELL, CONFIG, WARNING)  # in the order in which they are shown
_MAJOR = ("torch", "triton", "pytorch-triton", "flashinfer", "transformers")


def is_minor(key: str) -> bool:
    """Tells whether a key is the version of a package that seldom changes speed or answers."""
    name = key.removeprefix(PACKAGE)
    return key.startswith(PACKAGE) and not any(f"{name}-".startswith(f"{major}-") for major in _MAJOR)


def is_observed(key_or_change: str) -> bool:
    """Tells whether it may vary while the preset and what it runs stay the same."""
    return key_or_change.startswith(_OBSERVED)


def may_be_a_cause(change: str) -> bool:
    """Tells a change from one that only follows from the setup, such as a back end."""
    return change.startswith(SHELL) or not is_observed(change)


def is_a_setting(key: str) -> bool:
    """Tells whether a preset alone gives this key, with no boot."""
    return key.startswith(("server.", "env.")) or key in ("requirements", "overrides", "command")


def configured(identity: Identity) -> Identity:
    """Gives the identity without what was only observed, and may vary from one boot of a setup to the next."""
    return {key: value for key, value in identity.items() if not is_observed(key)}


def in_brief(identity: Identity) -> Identity:
    """Gives the identity without its long lists, for files that get a line for each run."""
    left_out = (CONFIG, WARNING)
    return {key: value for key, value in identity.items() if not (is_minor(key) or key.startswith(left_out))}


def _seen(identity: Identity) -> list[str]:
    return identity.get(SEEN, "").split()


def unseen(old: Identity, new: Identity) -> list[str]:
    """Says which parts could not be compared, and why."""
    if SEEN not in new:  # it is an older or an imported run
        return []
    of_new = [words for part, words in _IN_WORDS.items() if part not in _seen(new)]
    of_old = [words for part, words in _IN_WORDS.items() if part in _seen(new) and part not in _seen(old)]
    reasons = {"which could not be seen": of_new, "which the baseline lacks": of_old}
    return [f"the server's {', '.join(parts)}, {why}" for why, parts in reasons.items() if parts]


def _differs(key: str, old: Identity, new: Identity) -> bool:
    if old.get(key) == new.get(key) or key == SEEN:
        return False
    part = next((part for prefix, part in _PARTS.items() if key.startswith(prefix)), None)
    if part and not (part in _seen(old) and part in _seen(new)):
        return False
    on_both_sides = key in old and key in new
    if key.startswith(PATCH):  # its key is its digest, and its value is only its name
        return not on_both_sides
    if key.startswith(WARNING):
        return key not in old
    if key.startswith(BUILD):  # another version says enough
        version = PACKAGE + key.split(".")[1]
        return on_both_sides and old.get(version) == new.get(version)
    # The first release kept no features. A file or a field of the config comes and goes with a setting or a release.
    return on_both_sides or not key.startswith((FEATURE, FILE, CONFIG))


def _rank(key: str) -> int:
    if is_minor(key):
        return len(_AFTER_THE_SETTINGS) + 1
    for rank, prefix in enumerate(_AFTER_THE_SETTINGS, 1):
        if key.startswith(prefix):
            return rank
    return 0


def changed_keys(old: Identity, new: Identity) -> list[str]:
    """Gives the keys that are known to differ, with those that matter most first."""
    keys = sorted(key for key in old.keys() | new.keys() if _differs(key, old, new))
    flags = {key.split(".")[1].replace("-", "_") for key in keys if key.startswith("server.")}
    # A changed flag shows in the config too.
    own = [key for key in keys if not (key.startswith(CONFIG) and flags.intersection(key.split(".")))]
    return sorted(own, key=_rank)


def _in_words(key: str, old: Identity, new: Identity) -> str:
    if key.startswith(WARNING):
        return _NEW_WARNING + new[key]
    if key.startswith(PATCH):
        return f"patch {new.get(key) or old[key]} ({key.removeprefix(PATCH)}): {'added' if key in new else 'removed'}"
    return f"{key}: {old.get(key, 'unset')} -> {new.get(key, 'unset')}"


def identity_changes(old: Identity, new: Identity) -> list[str]:
    return [_in_words(key, old, new) for key in changed_keys(old, new)]


def setup_changes(old: Identity, new: Identity) -> list[str]:
    """Gives the changes that forbid pooling two boots. A launcher may set its variables anew for each."""
    changes = identity_changes(configured(old), configured(new))
    return [change for change in changes if not change.startswith(f"{LIVE}env.")]


def is_another_setup(old: Identity, new: Identity) -> bool:
    """Tells whether anything differs that could explain a loss."""
    return any(not key.startswith((BOOT, FEATURE, WARNING)) for key in changed_keys(old, new))


def common_to_boots(one: Identity, other: Identity) -> Identity:
    """Joins two boots of one setup. A feature needs both, and a warning of either is no news."""
    warnings = {key: text for key, text in other.items() if key.startswith(WARNING)}
    lacking = {key: "no" for key in one if key.startswith(FEATURE) and other.get(key) == "no"}
    return warnings | one | lacking


def is_alike(old: Identity, new: Identity) -> bool:
    """Tells whether nothing that is known to move speed or text differs."""
    return all(map(is_minor, changed_keys(configured(old), configured(new))))
