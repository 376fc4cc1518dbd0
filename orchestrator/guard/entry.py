"""The ways into the guard.

1. `confine`, once in a launcher: nothing outside scratch can be written, and connections are watched.
2. `cover`, in each forked child: the kernel gives the trial a layer for its writes, where it can.
3. `attach`, in each training process: Python's writes that no such layer takes are sent to scratch.
"""

import contextlib
import ctypes
import errno
import functools
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import landlock

from orchestrator.errors import InputError
from orchestrator.guard import caches, clients, monitor, mounts, overlay, redirects, seccomp, trackers
from orchestrator.guard.paths import Paths
from orchestrator.guard.plan import (
    CHOICE,
    CONFINES_ITSELF,
    REACHABLE,
    REDIRECTED_FROM,
    SHARED_MEMORY,
    TRIAL_SCRATCH,
    WRITABLE,
    Kind,
    Plan,
    current,
    refusal,
)

STARTUP = Path(__file__).with_name("startup_of_python")
NOT_IN_A_VIEW = "\0"
_HUB_IN_PYTHON = {"HF_HUB_DISABLE_XET": "1", "HF_HUB_ENABLE_HF_TRANSFER": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
"""The Hub's native downloaders cannot be checked. Without them it fetches the same files from Python."""
_OF_THE_SWEEPS_JOB = ("RAY_JOB_CONFIG_JSON_ENV_VAR", "RAY_JOB_ID")


@dataclass(frozen=True)
class Guarded:
    """What a training process needs to know of its guard."""

    plan: Plan
    root: str
    """The view's root folder, which prefixes the working folder's path, or else `NOT_IN_A_VIEW`."""

    @property
    def _caches(self) -> list[Path]:
        return [*self.plan.overlaid_caches, *self.plan.viewed_caches]

    def as_user_knows(self, text: str) -> str:
        """Return the text with each path in a view turned back into the user's original path."""
        return text.replace(self.root, "").replace(f"{self.plan.cache_layer}/view", "")

    def advice(self, error: BaseException, output: str) -> str:
        """Return a line to put before an error that the guard may have caused, or else an empty string."""
        name = self.as_user_knows(str(getattr(error, "filename", None) or ""))
        if isinstance(error, FileExistsError) and mounts.nearest(Path(name), self._caches):
            return f"{name} is in a cache, where what an earlier trial made lasts for the sweep. Use another folder.\n"
        refused = self._refused_write(f"{error}\n{output}")
        if not refused:
            return ""
        if name.count("/") == 1 and (SHARED_MEMORY / name[1:]).exists():  # as `shm_open` names it
            name = f"{SHARED_MEMORY}{name}"
        place = name or f"a file ({refused[:300]})"
        return (
            f"the job was not allowed to write {place}. The file guard may be why: give it a new, relative path, "
            f"or let it really write to a folder with --set env.{WRITABLE}=FOLDER.\n"
        )

    def _refused_write(self, output: str) -> str | None:
        """Return the first line that quotes an error with which this kind of guard refuses a write."""
        codes = {"mounts": (errno.EROFS, errno.EOVERFLOW), "landlock": (errno.EACCES,), "none": ()}[self.plan.kind]
        for line in output.splitlines():
            if any(os.strerror(code) in line for code in codes):
                return line
        return None


def confine(scratch: Path, cache_layer: Path, in_ray_worker: bool = False) -> Plan:
    """Restrict the writes, connections and signals of this thread and all that it starts. Return the plan.

    Unless `in_ray_worker`, the calling process becomes the monitor, and the call returns in a forked child.
    """
    plan = _plan(scratch.resolve(), cache_layer.resolve())
    can_monitor = _succeeds(functools.partial(_try_monitor, plan))
    _choose_kind(plan, can_monitor, in_ray_worker)
    caches.prepare(plan)
    _set_variables(plan, in_ray_worker)
    plan.publish()

    # Nothing may run between the monitor's start and Landlock's. The monitor leaves new files to Landlock but refuses
    # their removal, so a file made in between, such as `tempfile`'s trial of a folder, would stay in the user's folder.
    if can_monitor:
        monitor.start(plan, as_parent=not in_ray_worker)
    if plan.kind == "mounts":
        overlay.make_read_only(plan)
    elif plan.kind == "landlock":
        _restrict_with_landlock(plan)

    clients.install(plan)
    seccomp.restart_after_sigchld()
    return plan


def _choose_kind(plan: Plan, can_monitor: bool, in_ray_worker: bool) -> None:
    """Set `plan.kind` to the best file guard available, and `plan.refusal` if the user's code must not run."""
    choice = os.environ.get(CHOICE, "").strip().lower()
    if choice == "none":
        return
    plan.kind = _best_kind(plan, mounts_allowed=not choice and not in_ray_worker)
    if choice not in ("", "landlock"):
        plan.refusal = f"{CHOICE}={choice}: expected landlock or none, or leave it out."
    elif plan.kind == "none" or not can_monitor:
        plan.refusal = refusal(socket.gethostname())


def _set_variables(plan: Plan, in_ray_worker: bool) -> None:
    """Set environment variables so that libraries and child Pythons avoid what the guard would refuse."""
    (plan.scratch / "tmp").mkdir(exist_ok=True)
    _use_temporary_folder(str(plan.scratch / "tmp"))
    os.environ.update(_HUB_IN_PYTHON)
    os.environ.pop(CONFINES_ITSELF, None)  # Its children do not.
    if not in_ray_worker:  # A cluster's workers are not guarded, so a script's `ray.init()` starts a Ray in here.
        os.environ.update(RAY_ADDRESS="local", RAY_TMPDIR=str(plan.scratch), RAY_USAGE_STATS_ENABLED="0")
        for name in _OF_THE_SWEEPS_JOB:
            os.environ.pop(name, None)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    sys.dont_write_bytecode = True


def cover(trial: Path, cwd: Path) -> None:
    """Mount overlays that send writes to the scratch folder `trial`, if the guard uses mounts.

    Call it before any thread starts. The overlays outlast an `exec`.
    """
    plan = current()
    os.environ[TRIAL_SCRATCH] = str(trial)
    if plan.kind == "mounts":
        overlay.enter(plan, trial, cwd)


def attach(home: Path, runs_users_code: bool = True, originals: Sequence[Path] = ()) -> Guarded:
    """Change directory to `home` or its view, and redirect to scratch the Python writes that no overlay takes.

    `originals` are the user's folders of which this node has been sent a copy. It may be able to see them too.
    """
    plan = current()
    trial = Path(os.environ[TRIAL_SCRATCH])
    if plan.refusal and runs_users_code:
        raise InputError(plan.refusal)
    folder = home
    root = NOT_IN_A_VIEW
    temporary = plan.users_temporary_folder
    if not _all_overlaid(plan, trial):
        paths = Paths(plan, trial, home)
        if runs_users_code:
            folder = paths.working_folder()
            root = NOT_IN_A_VIEW if folder == home else str(paths.view.root)
        for original in originals:
            if not paths.is_direct(original):
                paths.redirect(original)
        if not paths.is_direct(Path(temporary or "/tmp")):
            temporary = str(trial / "tmp")
            Path(temporary).mkdir(exist_ok=True)
        redirects.install(paths)
        os.environ[REDIRECTED_FROM] = str(home)
    os.chdir(folder)
    os.environ["PWD"] = str(folder)
    _use_temporary_folder(temporary)
    trackers.install(trial)
    return Guarded(plan, root)


@functools.cache
def exists() -> bool:
    """Return whether this machine can guard a trial. Trying cannot be undone, so another process does it."""
    package_root = str(Path(__file__).parents[2])
    code = f"import sys; sys.path.append({package_root!r}); from {__name__} import _try_all; _try_all()"
    return subprocess.run([sys.executable, "-P", "-c", code], capture_output=True).returncode == 0


def _try_all() -> None:
    """Exit with 0 if both a file guard and the monitor work on this machine, and otherwise with 1."""
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder).resolve()
        plan = Plan("none", scratch, scratch, [scratch], mounts=mounts.table())
        guards_files = _has_landlock() or _best_kind(plan, mounts_allowed=True) != "none"
        sys.exit(0 if guards_files and _succeeds(functools.partial(_try_monitor, plan)) else 1)


def _plan(scratch: Path, cache_layer: Path) -> Plan:
    """Return a plan with no guard chosen yet, from the user's variables. Create its writable folders."""
    asked = [Path(folder).resolve() for folder in os.environ.get(WRITABLE, "").split(":") if folder]
    for folder in (cache_layer, *asked):
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
    return Plan(
        "none",
        scratch,
        cache_layer,
        writable=[scratch, cache_layer, *(folder for folder in asked if folder.is_dir())],
        reachable=os.environ.get(REACHABLE, "").replace(",", " ").split(),
        mounts=mounts.table(),
        users_temporary_folder=os.environ.get("TMPDIR"),
    )


def _best_kind(plan: Plan, mounts_allowed: bool) -> Kind:
    """Return the first kind of file guard that works here: "mounts" if allowed, "landlock", or "none"."""
    if mounts_allowed:
        with tempfile.TemporaryDirectory(dir=plan.scratch, ignore_cleanup_errors=True) as trial:
            if _succeeds(functools.partial(_try_mounts, replace(plan, kind="mounts"), Path(trial))):
                return "mounts"
    return "landlock" if _has_landlock() else "none"


def _succeeds(attempt: Callable[[], None]) -> bool:
    """Run `attempt` in a forked child and return whether it succeeded. A namespace or filter cannot be undone."""
    child = os.fork()
    if child == 0:
        try:
            attempt()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def _try_mounts(plan: Plan, trial: Path) -> None:
    overlay.make_read_only(plan)
    overlay.enter(plan, trial, plan.scratch)


def _try_monitor(plan: Plan) -> None:
    """Start a monitor, and raise unless it can judge a call. Connecting a datagram socket sends nothing."""
    monitor.start(plan, as_parent=True)
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        if probe.connect_ex(("127.0.0.1", 9)) not in (0, errno.ENETUNREACH):
            raise OSError("the monitor cannot read its callers")


def _has_landlock() -> bool:
    ctypes.set_errno(0)  # The library takes an earlier call's error for its own.
    with contextlib.suppress(landlock.LandlockError, OSError):
        return bool(landlock.landlock_abi_version())
    return False


def _restrict_with_landlock(plan: Plan) -> None:
    """Forbid this thread, and all that it starts, to write outside the plan's folders."""
    ctypes.set_errno(0)
    access = landlock.FSAccess
    rules = landlock.Ruleset(access.all() & ~(access.EXECUTE | access.READ_FILE | access.READ_DIR))
    rules.allow(*plan.writable, Path("/dev"), Path("/proc"))
    rules.apply()


def _all_overlaid(plan: Plan, trial: Path) -> bool:
    """Return whether overlays take every write, so that Python's file calls need no hooks.

    That needs root, since without it another group's files can never be copied into an overlay.
    """
    if os.geteuid() or plan.viewed_caches or not overlay.overlays_of(trial).get(overlay.ROOT):
        return False
    users = [point for point, mount in plan.mounts.items() if not mount.read_only]
    exempt = (*overlay.KERNELS_OWN, *plan.writable)
    return all(overlay.can_overlay(point, plan) or mounts.nearest(point, exempt) for point in users)


def _use_temporary_folder(folder: str | None) -> None:
    os.environ.pop("TMPDIR", None)
    if folder:
        os.environ["TMPDIR"] = folder
    tempfile.tempdir = None
