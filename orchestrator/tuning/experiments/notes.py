"""The notes that say what a setting does, and how to undo it."""

from orchestrator.spec.note import Note
from orchestrator.spec.setting import Setting


def described(setting: Setting) -> Note:
    """Return what a setting does, as a clause that follows its place, or as a whole one if it has none."""
    facts, where = setting.facts, setting.where
    placed = where.file is not None
    match setting.key.kind:
        case "argument":
            return Note("settings.passes", text=setting.text, called=setting.called, placed=placed)
        case "switch" | "transport":
            return Note("settings.turns_on", text=setting.text, placed=placed)
        case "variable":
            return Note("settings.sets_variable", text=setting.text, placed=placed)
        case "affinity":
            return Note(
                "settings.binds",
                bound_to=facts["bound_to"],
                cores=facts["cores"],
                by_line=facts["by_line"],
                placed=placed,
            )
        case "threads":
            return Note(
                "settings.threads", threads=facts["threads"], ranks=facts["ranks"], cores=facts["cores"], placed=placed
            )
        case "parameters":
            return Note(
                "settings.untrained",
                part=facts["part"],
                other_parts=facts["other_parts"],
                parameters=facts["parameters"],
                share=facts["share"],
                steps=facts["steps"],
                gets_gradients=facts["gets_gradients"],
                placed=placed,
            )


def fix_for(setting: Setting) -> Note:
    """Return how to put a setting back, as a clause in the imperative."""
    match setting.key.kind:
        case "argument" if setting.where.flag:
            return Note("settings.drop_flag", flag=setting.where.flag, unless_needed=not setting.debugging)
        case "argument" | "switch":
            return Note("settings.remove", text=setting.text, unless_needed=not setting.debugging)
        case "transport":
            return Note("settings.use_backend", backend=setting.default)
        case "variable":
            return Note("settings.unset", name=setting.name, unless_needed=not setting.debugging)
        case "affinity":
            return Note("settings.leave_affinity")
        case "threads":
            return Note("settings.fewer_threads", threads=setting.default)
        case "parameters":
            return Note(
                "settings.freeze",
                part=setting.facts["part"],
                other_parts=setting.facts["other_parts"],
                searches_graph=setting.facts["searches_graph"],
            )
