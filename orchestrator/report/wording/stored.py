"""Messages that were read back from the tables, where they are stored already worded."""

from orchestrator.report.wording import Wording

WARNINGS: dict[str, Wording] = {
    "warning": "{text}",
    "secret": (
        "This folder's tables hold what looks like a secret, and its logs may too. It is withheld here, but do not "
        "share the folder."
    ),
}
REMARKS: dict[str, Wording] = dict.fromkeys(
    ("remark", "would_not_fit", "link_between_nodes", "link_inside_nodes"), "{text}"
)
