"""The deep-learning frameworks: one record for each, and below it the device code that scripts and jobs share.

Code elsewhere asks a `Framework` for what differs, and never tests its name. A record refers to code as
`module:name`, because only a training process may import a framework.
"""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Framework:
    """What differs between PyTorch and TensorFlow: defaults, abilities, and references to their code."""

    name: str
    """Its package, which is also what `KERAS_BACKEND` calls it."""
    libraries: frozenset[str]
    """The packages whose import suggests that a script trains with it."""
    job_class: str
    """The class of `orchestrator.job` that a job written for it returns."""
    trains: tuple[str, ...]
    """The classes of all the jobs that its backends can train."""
    default_backend: str
    """Its data-parallel backend with one process for each worker. Links are measured by this one's all-reduce."""
    trial_start_s: float
    """What it takes to start a trial, once the launcher has imported the framework."""
    cluster_variable: str | None = None
    """A variable that must list all processes of a trial in TensorFlow's JSON format, beside `torchrun`'s variables."""

    probe: str
    """The class that follows a script's training for the probe. See `probe.steps.FrameworkProbe`."""
    launch: str
    """The function that gives a script its trial's ranks and devices, as its launcher would."""
    tuning: str
    """The function that hooks the calls which a remedy can change."""
    seeder: str
    """The function that seeds its random numbers."""
    loader_seeding: str | None = None
    """The function that makes a batch's random numbers independent of the process that loads it, if one is needed."""
    tracer: str | None = None
    """The context manager that takes a profiler's trace, if there is one."""
    marks: str | None = None
    """The class that marks ranges in such a trace and on the GPU, if there is one."""
    workloads: str
    """The module with its built-in workloads."""
    known_jobs: str
    """The file in `workloads/known/` with the jobs of known results that `doctor` runs."""
    has_all_known_jobs: bool = False
    """Whether those include a timed kernel, a fork, a script, and an all-reduce that needs only one GPU."""

    defaults_to_tf32: bool = False
    can_rehearse: bool = False
    can_estimate_memory: bool = False
    has_tensor_parallel: bool = False


TORCH = Framework(
    name="torch",
    libraries=frozenset(
        {"torch", "lightning", "pytorch_lightning", "accelerate", "transformers", "timm", "torchvision"}
    ),
    job_class="TorchJob",
    trains=("TorchJob", "KerasJob"),
    default_backend="torch-ddp",
    trial_start_s=0.3,
    probe="orchestrator.probe.torch.training:TorchProbe",
    launch="orchestrator.probe.torch.launch:install",
    tuning="orchestrator.tuning.rank.torch_builds:install",
    seeder="torch:manual_seed",
    loader_seeding="orchestrator.tuning.rank.seeded:install",
    tracer="orchestrator.frameworks.torch.tracing:traced",
    marks="orchestrator.frameworks.torch.marks:Marks",
    workloads="orchestrator.workloads.torch_jobs",
    known_jobs="known_torch.py",
    has_all_known_jobs=True,
    can_rehearse=True,
    can_estimate_memory=True,
    has_tensor_parallel=True,
)

TENSORFLOW = Framework(
    name="tensorflow",
    libraries=frozenset({"tensorflow", "keras", "tf_keras"}),
    job_class="KerasJob",
    trains=("KerasJob",),
    default_backend="tf-multiworker",
    trial_start_s=1.2,
    cluster_variable="TF_CONFIG",
    probe="orchestrator.probe.tensorflow.training:TensorFlowProbe",
    launch="orchestrator.probe.tensorflow.launch:install",
    tuning="orchestrator.tuning.rank.tensorflow_builds:install",
    seeder="keras.utils:set_random_seed",
    workloads="orchestrator.workloads.keras_jobs",
    known_jobs="known_tensorflow.py",
    defaults_to_tf32=True,
)

FRAMEWORKS = {framework.name: framework for framework in (TORCH, TENSORFLOW)}
CLUSTER_VARIABLES = tuple(framework.cluster_variable for framework in FRAMEWORKS.values() if framework.cluster_variable)
