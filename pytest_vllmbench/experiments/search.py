"""Searching for the settings that bring a fault. It is handed a way to boot, and knows no preset."""

from collections import Counter
from collections.abc import Callable, Sequence
from math import ceil, log2

from ..errors import VllmbenchError

Answer = bool | None  # None: that one cannot tell
Keys = frozenset[str]
# A fault that shows in 80% of boots hides from three in 0.8% of cases, and from five in 0.03%.
CLEAN_BOOTS = 3
CLEAN_BOOTS_IF_IT_HIDES = 5
FEW_KEYS = 4
MOST_CAUSES = 3


class NotFound(VllmbenchError):
    """No setting can be named. The message says why."""


class NotAmongThese(NotFound):
    """The fault shows with none of the keys."""


def first_bad(count: int, is_bad: Callable[[int], Answer]) -> tuple[int, int]:
    """The last good and the first bad position, given that 0 is good and `count` is bad."""
    good, bad = 0, count
    while True:
        for middle in sorted(range(good + 1, bad), key=lambda position: abs(2 * position - good - bad)):
            if (answer := is_bad(middle)) is not None:
                good, bad = (good, middle) if answer else (middle, bad)
                break
        else:
            return good, bad


def smallest_set(keys: Sequence[str], is_bad: Callable[[Keys], Answer]) -> list[str]:
    """The end of the shortest bad start of `keys` is needed. With it held, the search goes on before it."""
    needed: list[str] = []
    rest = list(keys)
    while rest:
        good, bad = first_bad(len(rest), lambda count: is_bad(frozenset(needed + rest[:count])))  # noqa: B023
        needed, rest = rest[good:bad] + needed, rest[:good]
        if not rest or is_bad(frozenset(needed)):
            break
    return needed


class Search:
    """Runs `smallest_set` on a fault that may come and go.

    A boot that shows the fault is proof, and a clean one is only a sign. So a key is named once the fault has shown
    with it, and has stayed away without it on several boots, the last of which had all the other keys.
    """

    def __init__(self, keys: Sequence[str], boot: Callable[[Keys], Answer]) -> None:
        """`boot` tells whether a fresh boot with these keys shows the fault. With all of them, it has shown once."""
        self._keys = list(keys)
        self._all = frozenset(keys)
        self._boot = boot
        self._bad: set[Keys] = set()
        self._clean: Counter[Keys] = Counter()
        self._mute: set[Keys] = set()
        self._cured: set[Keys] = set()

    def _try(self, keys: Keys) -> Answer:
        answer = self._boot(keys)
        if answer:
            self._bad.add(keys)
        elif answer is None:
            self._mute.add(keys)
        else:
            self._clean[keys] += 1
        return answer

    def _has_shown(self, keys: Keys) -> bool:
        return any(bad <= keys for bad in self._bad)

    @property
    def comes_and_goes(self) -> bool:
        """Whether a boot was clean although the fault has shown with the same keys, or with fewer."""
        return any(map(self._has_shown, self._clean))

    def require_fault(self) -> None:
        """Boots the failed setup until the fault has shown on some fresh boot."""
        while not self._bad:
            if self._clean[self._all] == CLEAN_BOOTS + 1:
                raise NotFound(f"the fault did not show again in {CLEAN_BOOTS + 1} more tries of that setup")
            if self._try(self._all) is None:
                raise NotFound("a fresh boot of that setup failed in another way")

    def _is_bad(self, keys: Keys) -> Answer:
        if keys == self._all or self._clean.total() > ceil(log2(len(self._keys))) + 2:
            self.require_fault()
        if self._has_shown(keys):
            return True
        if keys in self._mute:
            return None
        return False if keys in self._clean else self._try(keys)

    def _stays_away(self, keys: Keys, credit: int = 0) -> Answer:
        """Boots these keys until the fault shows, or enough boots were clean. It boots at least once.

        `credit` counts earlier boots that speak for the same.
        """
        clean = 0
        while not self._has_shown(keys):
            # Among more keys, luck has more ways to fit one of them.
            enough = CLEAN_BOOTS + (len(self._keys) > FEW_KEYS)
            if clean and clean + credit >= (CLEAN_BOOTS_IF_IT_HIDES if self.comes_and_goes else enough):
                self._cured.add(keys)
                return True
            if keys in self._mute or self._try(keys) is None:
                return None
            clean += 1
        return False

    def _smallest_shown(self, suspects: Sequence[str]) -> list[str]:
        """Gives the fewest of the suspects with which a boot has shown the fault."""
        if self._is_bad(frozenset()):
            raise NotAmongThese("the fault shows with none of them")
        self._is_bad(frozenset(smallest_set(suspects, self._is_bad)))
        self.require_fault()
        shown = min(
            (bad for bad in self._bad if bad <= set(suspects)), key=lambda bad: (len(bad), sorted(bad))
        )
        return [key for key in suspects if key in shown]

    def _is_cure(self, key: str, needed: Sequence[str], among: Sequence[str]) -> Answer:
        # Keys that seem to be needed together are also what a lucky boot leaves behind, so their past counts nothing.
        credit = (
            sum(count for seen, count in self._clean.items() if key not in seen) if len(needed) == 1 else 0
        )
        return self._stays_away(frozenset(among) - {key}, credit)

    def _one_cause(self, suspects: list[str]) -> list[str]:
        """Gives keys that bring the fault only together."""
        needed = self._smallest_shown(suspects)
        for key in needed if len(needed) > 1 else ():
            others = [other for other in needed if other != key]
            if self._is_cure(key, needed, suspects) is False and self._stays_away(frozenset(others)) is False:
                return self._one_cause(others)
        return needed

    def causes(self) -> list[list[str]]:
        """Gives each set of keys that brings the fault. Taking one key out of each set cures it."""
        causes: list[list[str]] = []
        rest = self._keys
        while len(causes) < MOST_CAUSES:
            needed = self._one_cause(rest)
            cures = [key for key in needed if frozenset(rest) - {key} not in self._mute] or needed
            causes.append(cures)
            cured = frozenset(rest) - {cures[0]} in self._cured or self._is_cure(cures[0], needed, rest)
            if cured is None:
                raise NotFound("the boots that could have told failed in another way")
            if cured:
                return causes
            if self._stays_away(frozenset()) is False:  # its one clean boot was luck
                raise NotAmongThese("the fault shows with none of them")
            rest = [key for key in rest if key != cures[0]]
        raise NotFound(
            f"it has over {MOST_CAUSES} causes, among them {', '.join(cause[0] for cause in causes)}"
        )
