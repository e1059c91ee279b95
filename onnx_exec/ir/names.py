"""Values are told apart by identity, but files and listings need names that differ."""

from collections import Counter
from collections.abc import Iterable


class UniqueNames:
    """Called with a name, returns it, or a numbered form of it if it has been taken."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = {"", *taken}
        self._uses: Counter[str] = Counter()

    def __call__(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._uses[wanted] += 1
            name = f"{wanted or 'value'}_{self._uses[wanted]}"
        self._taken.add(name)
        return name
