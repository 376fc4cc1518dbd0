"""Makes a remedy of each of a job's settings, so that `tune` tries putting it back like any other change."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

from orchestrator.remedies.case import Case
from orchestrator.remedies.conditions import ALWAYS, Condition
from orchestrator.remedies.remedy import Change, Remedy
from orchestrator.spec.launch import UNSET
from orchestrator.spec.setting import Setting
from orchestrator.spec.tuning import PROVED, UNPROVED, Edit

_ONLY_IF = {
    "parameters": "no step of the run trains those parameters",
    "affinity": "the other programs on the node can share those cores",
    "threads": "no result depends on the number of threads",
}


@dataclass(frozen=True, kw_only=True)
class Reset(Remedy):
    """Puts one setting back to its default. Only that of a debugging switch is right for any run, and is patched in."""

    setting: Setting

    def offers(self, case: Case) -> list[Any] | str:
        return [self.setting.default]

    def change(self, case: Case, value: Any) -> Change:
        setting = self.setting
        is_argument = setting.key.kind == "argument"
        edit = Edit(setting.key.as_edit, repr(setting.default), keyword=setting.name if is_argument else None)
        keys = {f"env.{setting.variable}": UNSET} if setting.variable else {}
        return Change(self.name, value, keys, (edit,), PROVED if setting.debugging else UNPROVED)


def resets_of(settings: Iterable[Setting], taken: Collection[str]) -> list[Reset]:
    """Return a remedy for each setting, but for those whose names are `taken`: a remedy has better values for them."""
    resets: dict[str, Reset] = {}
    for setting in settings:
        if setting.name in taken or (setting.key.kind == "threads" and "num_threads" in taken):
            continue
        only_if = _ONLY_IF.get(setting.key.kind, f"the run can do without what {setting.text} is there for")
        reset = Reset(
            setting.name, (), "", condition=ALWAYS if setting.debugging else Condition(only_if), setting=setting
        )
        if reset.name in resets:
            reset = replace(reset, name=f"{setting.name} of {setting.called.replace('.', ' ')}")
        resets[reset.name] = reset
    return list(resets.values())
