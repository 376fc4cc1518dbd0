"""`orchestrator doctor --self-test --no-ray`: trials whose right answers are known."""

import orchestrator
from benchmarks.gpu.part import judged


def run(folder):
    check_up = orchestrator.doctor(ray=False, self_test=True)
    document = check_up.to_json()
    figures = {"answers": document["self_test"], "warnings": document["warnings"]}
    wrong = [answer["name"] for answer in figures["answers"] if not answer["ok"]]
    if not check_up.ok and not wrong:
        wrong = figures["warnings"][:1]
    return judged(figures, wrong)
