"""Finds each case of the base among the new results."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from kbench.results.cases import CaseKey, Cases, environment_of, full_label, short_labels
from kbench.results.result import Result

# Which leftover cases may stand in for each other, in the order in which they were measured.
StandIns = Literal["none", "same name", "any name"]
_METHOD_KEYS = ("cache", "timer", "cuda_graph")


@dataclass(frozen=True)
class Match:
    """The runs of one case on the two sides, without those that failed."""

    key: CaseKey  # the base's
    label: str
    base: list[Result]
    new: list[Result]
    is_across_hardware: bool = False
    is_across_parameter: bool = False

    def mentions(self, text: str) -> bool:
        return text in self.label or text in full_label(self.new[0])

    def differences(self) -> Iterator[tuple[str, object, object]]:
        """Each aspect of the set-up that both sides record and disagree on, with its two values."""
        old, new = self.base[-1], self.new[-1]
        before, after = environment_of(old), environment_of(new)
        aspects: dict[str, tuple[object, object]] = {
            "hardware": (before.device_name, after.device_name),
            "driver": (before.driver, after.driver),
            "threads": (before.threads or None, after.threads or None),
        }
        aspects |= {name: (before.versions.get(name), version) for name, version in after.versions.items()}
        aspects |= {name: (old.method.get(name), new.method.get(name)) for name in _METHOD_KEYS}
        for aspect, (first, second) in aspects.items():
            if first != second and first not in (None, "") and second not in (None, ""):
                yield aspect, first, second


@dataclass(frozen=True)
class Matching:
    matches: list[Match]
    only_in_base: list[str]
    only_in_new: list[str]
    failed: list[tuple[str, str]]  # the label and the error of each case that failed on the new side
    under_other_conditions: list[str] = field(default_factory=list)  # of those that are only in the base


def match_cases(base: Cases, new: Cases, stand_ins: StandIns = "none") -> Matching:
    """Cases pair up on the same hardware, or else on the only hardware that each side has for them."""
    sound_base, sound_new = _without_failures(base), _without_failures(new)
    partner = {key: key for key in sound_base if key in sound_new}

    def leftovers(group_of: Callable[[CaseKey], Hashable]) -> list[tuple[list[CaseKey], list[CaseKey]]]:
        taken = set(partner.values())
        groups: dict[Hashable, tuple[list[CaseKey], list[CaseKey]]] = defaultdict(lambda: ([], []))
        for key in sound_base:
            if key not in partner:
                groups[group_of(key)][0].append(key)
        for key in sound_new:
            if key not in taken:
                groups[group_of(key)][1].append(key)
        return [(olds, news) for olds, news in groups.values() if len(olds) == len(news)]

    for olds, news in leftovers(lambda key: (key.name, key.params, key.conditions)):
        if len(olds) == 1:
            partner[olds[0]] = news[0]
    for olds, news in leftovers(lambda key: (key.name, key.params)):
        if len(olds) == 1 and not (olds[0].conditions.threads and news[0].conditions.threads):
            partner[olds[0]] = news[0]  # one side's file does not say how it ran
    same_cases = dict(partner)
    if stand_ins != "none":
        for olds, news in leftovers(lambda key: key.name if stand_ins == "same name" else ""):
            partner |= zip(olds, news, strict=True)

    aliases = {key: old for old, key in same_cases.items()}
    listed = list(dict.fromkeys([*base, *(key for key in new if key not in aliases)]))
    label = dict(zip(listed, short_labels(listed), strict=True))
    matches = [
        Match(
            key=old,
            label=label[old] if old in same_cases else f"{label[old]} -> {label[key]}",
            base=sound_base[old],
            new=sound_new[key],
            is_across_hardware=old in same_cases and "" != old.hardware != key.hardware != "",
        )
        for old, key in partner.items()
    ]
    failed = {key: run.error for key, runs in new.items() for run in runs if run.error}
    # A failure may not know its hardware or parameters, so only its name can be looked for.
    new_names = {key.name for key in new}
    failed_cases = {(key.name, key.params) for key in failed}
    gone = [key for key in sound_base if key not in partner and (key.name, key.params) not in failed_cases]
    gone += [key for key in base if key not in sound_base and key.name not in new_names]
    taken = set(partner.values())
    unmatched_new = {(key.name, key.params) for key in sound_new if key not in taken}
    return Matching(
        matches=matches,
        only_in_base=[label[key] for key in gone],
        only_in_new=[label[key] for key in sound_new if key not in taken],
        failed=[(label[aliases.get(key, key)], error) for key, error in failed.items()],
        under_other_conditions=[label[key] for key in gone if (key.name, key.params) in unmatched_new],
    )


def _without_failures(cases: Cases) -> Cases:
    sound = {key: [run for run in runs if not run.error] for key, runs in cases.items()}
    return {key: runs for key, runs in sound.items() if runs}
