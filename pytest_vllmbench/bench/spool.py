"""Keeping a long run's rounds and samples in bounded memory."""

import pickle
import random
import tempfile
from collections.abc import Iterable, Iterator, Sequence

from ..files import MIB
from ..records.raw import Batch

MOST_SAMPLES = 100_000


class Spool:
    """Batches in their order. Past the first few MiB they wait on disk."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(4 * MIB)  # noqa: SIM115  a Run may read it long after its call
        self._size = 0

    def __del__(self) -> None:
        self._file.close()

    def extend(self, batches: Iterable[Batch]) -> None:
        self._file.seek(self._size)
        for batch in batches:
            pickle.dump(batch, self._file)
        self._size = self._file.tell()

    def __iter__(self) -> Iterator[Batch]:
        position = 0
        while position < self._size:
            self._file.seek(position)
            batch, position = pickle.load(self._file), self._file.tell()
            yield batch


class Reservoir:
    """All samples up to a limit, and past that an even draw of them."""

    def __init__(self) -> None:
        self.kept: list[float] = []
        self._seen, self._random = 0, random.Random(0)

    def add(self, samples: Sequence[float]) -> None:
        room = MOST_SAMPLES - len(self.kept)
        self.kept += samples[:room]
        start = self._seen
        self._seen += len(samples)
        for at in range(room, len(samples)):
            if (place := int(self._random.random() * (start + at + 1))) < MOST_SAMPLES:
                self.kept[place] = samples[at]
