"""Notes on the configuration that is advised."""

from orchestrator.report.wording import Wording

WARNINGS: dict[str, Wording] = {
    "batch_unknown": "Where the global batch is not known, --max-global-batch could not be applied.",
    "larger_batch": (
        "More samples a second is not sooner to accuracy: past some size, a larger global batch teaches no more per "
        "step. Check that the model still converges, and bound the batch with `analyze --max-global-batch`."
    ),
    "precisions_differ": "These differ in precision, and throughput does not show what that does to accuracy.",
    "too_close": "Where another configuration is within {share:.0%} of the best, the choice between them may be noise.",
    "near_deadline": "The cheapest is close to the deadline: at the slow end of its interval it misses it.",
    "steps_only": "Times leave out checkpoints and validation.",
    "steps_only_no_start_up": "Times leave out checkpoints and validation, and start-up, which was not given.",
}
