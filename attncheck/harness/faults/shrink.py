"""Shrinks a failure to the smallest shapes, fewest options, plainest layout and simplest values."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from attncheck.harness.case import PLAIN, Case
from attncheck.harness.faults.lab import Lab, Reproducer
from attncheck.harness.faults.trigger import MILD_LOGITS, SIZES
from attncheck.harness.generation.sizes import LONG, TILE_EDGES
from attncheck.harness.subject import Step

LADDER = sorted({0, 1, 2, 3, 4, 5, *(edge + step for edge in TILE_EDGES | LONG for step in (-1, 0, 1, 2))})
RECIPES = ("logits", "values", "upstream", "seed")
SWITCHES = tuple(name for name in PLAIN if name not in (*SIZES, *RECIPES, "dtype", "variant"))
# For a field that has to stay on, its values from the simplest up.
SIMPLEST: dict[str, tuple[Any, ...]] = {
    "grads": (("q",), ("k",), ("v",), ("bias",), ("q", "k", "v")),
    "scale": (1.0, 0.5, 0.0, -1.0),
    "softcap": (1.0,),
    "sinks": ("normal",),
    "dropout_p": (0.5,),
    "offset": (16.0, -16.0, 100.0, -100.0, -200.0),
    "mask": ("all", "last_only", "ends", "none", "triangle", "random"),
    "bias": ("zero", "normal", "fine"),
    "bias_holes": ("last_only", "ends", "none", "triangle", "random"),
    "key_mask": ("right", "left"),
    "rotary": ("halves",),
    **{name: ("guarded", "transposed") for name in PLAIN if name.endswith("_layout")},
}


class Shrinker:
    def __init__(self, lab: Lab, known: Reproducer) -> None:
        self.lab, self.best = lab, known
        self.settled: set[str] = set()  # the sizes below which it had time to look

    @property
    def case(self) -> Case:
        return self.best.case

    def run(self) -> Reproducer:
        for _ in range(4):
            start = self.case.without(*RECIPES)
            self._try(self.case.edit(batch=1, kv_heads=1, group=1), seeds=0)
            self._switch_off()
            self._shrink_lists()
            for name in ("batch", "kv_heads", "group", "head_dim", "v_dim"):
                self._lower_field(name)
            self._shrink_lengths()
            self._lower_equal_sizes()
            self._prefer_more_keys()
            if self.case.without(*RECIPES) == start:
                break
        self._simplify_before()
        self._simplify_values()
        return self.best

    def _try(self, *cases: Case, seeds: int = 2) -> bool:
        for case in dict.fromkeys(cases):
            moved = self.lab.moved(self.best, case)
            if moved is None or moved.case == self.case or _size(moved.case) > _size(self.case):
                continue
            if found := self.lab.fails_near(self.best, case, seeds):
                self.best = found
                return True
        return False

    def _try_earlier(self, name: str, options: Iterable[Any]) -> None:
        for option in options:
            if getattr(self.case, name) == option or self._try(self.case.edit(**{name: option})):
                return

    def _switch_off(self) -> None:
        self._try_earlier("dtype", self.lab.spec.dtypes)
        self._try_earlier("variant", self.lab.spec.variants)
        for name in SWITCHES:
            if self.case.has(name) and not self._try(*_without(self.case, name)):
                self._try_earlier(name, SIMPLEST.get(name, ()))
        self._try(self.case.without("logits"), seeds=0)

    def _lower(self, current: int, build: Callable[[int], list[Case]], least: int = 1) -> None:
        """Climbs the ladder of tile edges to the first value that fails, then bisects below it."""
        passing = least - 1
        for value in (value for value in LADDER if least <= value < current):
            if self._try(*build(value), seeds=3 if value <= 2 else 0 if value > 40 else 1):
                current = value
                break
            passing = value
        while current - passing > 1 and not self.lab.out_of_time:
            middle = (current + passing) // 2
            passing, current = (passing, middle) if self._try(*build(middle), seeds=0) else (middle, current)

    def _lower_field(self, name: str) -> None:
        def build(value: int) -> list[Case]:
            case = self.case.edit(**{name: value})
            if name == "batch":  # the rows that matter may be the last ones
                rows = {key: (getattr(case, key) or ())[-value:] or None for key in ("kv_lens", "kv_starts")}
                return [case, case.edit(**rows)]
            return [case]

        self._lower(getattr(self.case, name) or 0, build)
        self._settle(name)
        if name == "group" and self.case.group > 1:
            self._try(self.case.edit(kv_heads=self.case.q_heads, group=1))

    def _shrink_lengths(self) -> None:
        if self.case.sequences or self.case.steps:
            return

        def keys(value: int) -> list[Case]:
            case, cut = self.case, self.case.kv_len - value
            alone = case.edit(kv_len=value)
            cases = [alone, alone.edit(q_len=max(1, case.q_len - cut))]
            if value > 5 and case.logits in MILD_LOGITS:  # a lone key in a new tile seldom matters by luck
                cases.append(alone.edit(logits="last_wins"))
            if case.kv_lens:
                cases.append(alone.edit(kv_lens=tuple(min(n, value - 1) for n in case.kv_lens)))
            if case.window and value <= 5:
                cases.append(alone.edit(window=tuple(side and 0 for side in case.window)))
            for name in ("mask", "bias_holes"):
                if case.has(name):
                    cases += [alone.edit(**{name: pattern}) for pattern in ("last_only", "ends")]
            return cases

        self._try(self.case.edit(q_len=1), seeds=0)
        self._lower(self.case.kv_len, keys)
        self._settle("kv_len")
        self._lower_field("q_len")

    def _settle(self, size: str) -> None:
        if not self.lab.out_of_time:
            self.settled.add(size)

    def _lower_equal_sizes(self) -> None:
        """A fault that needs two sizes to be equal outlasts no change to one of them."""
        for size in {getattr(self.case, name) for name in SIZES}:
            equal = [name for name in SIZES if getattr(self.case, name) == size and name != "q_heads"]
            if size > 2 and len(equal) > 1:
                self._try(*(self.case.edit(**dict.fromkeys(equal, smaller)) for smaller in (2, 3)))

    def _prefer_more_keys(self) -> None:
        """With one key, a wrong score shows only in the LSE, and a wrong position only in an empty row."""
        case = self.case
        if case.kv_len == 1 and case.empty_rows and case.q_len == 2:
            self.best = self.lab.fails_near(self.best, case.edit(empty_rows=False, q_len=1, kv_len=2)) or self.best
        elif case.kv_len == 1 and case.return_lse:
            self.best = self.lab.fails_near(self.best, case.edit(return_lse=False, kv_len=2)) or self.best

    def _shrink_lists(self) -> None:
        for name in ("steps", "sequences"):
            for index in reversed(range(len(getattr(self.case, name) or ()))):
                items = getattr(self.case, name)
                if len(items) > max(1, index):
                    self._try(self.case.edit(**{name: items[:index] + items[index + 1 :]}), seeds=0)
        if sequences := self.case.sequences:  # by rank, which keeps equal lengths equal
            ranks = sorted({n for pair in sequences for n in pair})
            ranked = [tuple(tuple(ranks.index(n) + least for n in pair) for pair in sequences) for least in (0, 1)]
            self._try(*(self.case.edit(sequences=each, empty_rows=True) for each in ranked))
        for name in ("window", "kv_lens", "kv_starts", "sequences", "steps"):
            for path in _number_paths(getattr(self.case, name) or (), name)[:12]:
                self._lower_at(name, path)
        if self.case.window:
            left, right = self.case.window
            self._try(self.case.edit(window=(left, None)), self.case.edit(window=(None, right)))
        sizes = sorted(self.lab.spec.page_sizes)
        self._try_earlier("page_size", sizes if self.case.page_size else ())

    def _lower_at(self, name: str, path: tuple[int, ...]) -> None:
        def build(value: int) -> list[Case]:
            if not getattr(self.case, name):
                return []
            cases = [self.case.edit(**{name: _set(getattr(self.case, name), path, value)})]
            if name == "sequences":
                cases.append(self.case.edit(sequences=_set(self.case.sequences, path[:1], (value, value))))
            return cases

        current = getattr(self.case, name)
        for index in path:
            current = current[index] if current and index < len(current) else None
        self._lower(current or 0, build, least=int(name == "steps"))

    def _simplify_before(self) -> None:
        """Makes each earlier call differ from the failing one in as little as it can."""
        for index in range(min(len(self.best.before), 4)):
            for name, value in vars(self.case).items():
                earlier, case = self.best.before[index]
                adapted = earlier.adapt(case.edit(**{name: value}), self.lab.spec)
                if adapted and adapted != case and not self.lab.out_of_time:
                    before = _set(self.best.before, (index,), Step(earlier, adapted))
                    self.best = self.lab.retry(replace(self.best, before=before)) or self.best

    def _simplify_values(self) -> None:
        simplest = {"logits": ("zero", "integers", "normal"), "values": ("index", "one_hot", "normal")}
        for name, options in (simplest | {"upstream": ("ones", "normal"), "seed": (0, 1)}).items():
            for option in options:
                moved = self.lab.moved(self.best, self.case.edit(**{name: option}))
                if getattr(self.case, name) == option or self.lab.out_of_time:
                    break
                if moved and (found := self.lab.retry(moved)):
                    self.best = found
                    break


def _size(case: Case) -> tuple[int, ...]:
    """No step of shrinking may raise this, whatever fitting the case to the limits does."""
    return (case.kv_len, case.batch * case.q_heads * case.q_len)


def _without(case: Case, name: str) -> list[Case]:
    plain = case.without(name)
    if name == "sequences":
        return [plain.edit(q_len=q, kv_len=kv) for q, kv in case.sequences or () if q and kv]
    if name == "kv_lens":
        return [plain, *(plain.edit(kv_len=n) for n in (case.kv_lens or ())[:4] if n)]
    if name == "v_dim":
        return [plain, plain.edit(head_dim=case.out_dim)]
    return [plain]


def _number_paths(items: tuple[Any, ...], name: str) -> list[tuple[int, ...]]:
    inner = {"sequences": (0, 1), "steps": (2,)}.get(name)
    return [(i, j) for i in range(len(items)) for j in inner] if inner else [(i,) for i in range(len(items))]


def _set(items: Any, path: tuple[int, ...], value: Any) -> Any:
    if not path:
        return value
    return tuple(_set(item, path[1:], value) if i == path[0] else item for i, item in enumerate(items))
