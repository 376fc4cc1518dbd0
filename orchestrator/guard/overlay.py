"""Guards files with mounts.

A launcher sees the whole file tree read-only. Each of its trials then lays overlays on that tree, which cost nothing
until they are written to. A mount that is not known to bear an overlay is never touched, and stays read-only.
"""

import contextlib
import fcntl
import hashlib
import heapq
import os
import pickle
import re
import struct
from pathlib import Path

from orchestrator.guard import libc
from orchestrator.guard.mounts import BEAR_AN_OVERLAY, LOCAL, nearest, type_at
from orchestrator.guard.plan import SHARED_MEMORY, Plan

CLONE_NEWNS, CLONE_NEWUSER = 0x20000, 0x10000000
MS_BIND, MS_REC, MS_UNBINDABLE, MS_PRIVATE = 0x1000, 0x4000, 0x20000, 0x40000
OPEN_TREE, MOVE_MOUNT, MOUNT_SETATTR = 428, 429, 442  # The same on every architecture.
AT_FDCWD, AT_RECURSIVE, OPEN_TREE_CLONE, MOVE_MOUNT_F_EMPTY_PATH, MOUNT_ATTR_RDONLY = -100, 0x8000, 1, 4, 1
ROOT = Path("/")
KERNELS_OWN = (Path("/proc"), Path("/sys"), Path("/dev"))
REAL_SHARED_MEMORY = "shared-memory"
RECORD, CACHE_WORK = "overlays.pickle", "work"

Overlays = dict[Path, bool]
"""For each folder at which the trial's tree has a mount: whether that is an overlay."""


def make_read_only(plan: Plan) -> None:
    """Enter a mount namespace in which only the plan's folders are writable. The process must have one thread."""
    for mount in plan.mounts.values():
        if mount.type == "autofs" and not str(mount.point).startswith(("/proc", "/boot", "/efi")):
            raise OSError("what is mounted on demand would be hidden, or left unguarded")
    _enter_mount_namespace()
    if ROOT in plan.writable:
        return

    # Copies that are taken now stay writable.
    copies = {folder: _copy_of_mounts(folder) for folder in sorted({Path("/proc"), *plan.writable})}
    attributes = struct.pack("4Q", MOUNT_ATTR_RDONLY, 0, 0, 0)
    libc.call("syscall", MOUNT_SETATTR, AT_FDCWD, b"/", AT_RECURSIVE, attributes, len(attributes))
    for folder, copy in copies.items():
        libc.call("syscall", MOVE_MOUNT, copy, b"", AT_FDCWD, bytes(folder), MOVE_MOUNT_F_EMPTY_PATH)
        os.close(copy)

    if SHARED_MEMORY not in plan.writable:  # Some libraries make a semaphore when they are imported.
        (plan.scratch / REAL_SHARED_MEMORY).mkdir(exist_ok=True)
        _mount(str(SHARED_MEMORY), plan.scratch / REAL_SHARED_MEMORY, flags=MS_BIND | MS_REC)
        _mount_memory(SHARED_MEMORY)
    os.chdir(plan.scratch)  # The old working folder lies under the new mounts.


def _enter_mount_namespace() -> None:
    """Move this process into a private mount namespace and, unless it is root, a user namespace too."""
    user = os.geteuid()
    group = os.getegid()
    libc.call("unshare", CLONE_NEWNS | (CLONE_NEWUSER if user else 0))
    if user:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    _mount("none", ROOT, flags=MS_REC | MS_PRIVATE)


def enter(plan: Plan, trial: Path, cwd: Path) -> None:
    """Chroot this child of a read-only launcher into the trial's overlaid tree, where writes land in scratch.

    The ranks of a trial share one namespace: the first makes it, and the others join. Call it before any thread starts.
    """
    with (trial / "overlays.lock").open("a+") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        lock.seek(0)
        if maker := lock.read():
            with Path(f"/proc/{maker}/ns/mnt").open() as namespace:
                libc.call("setns", namespace.fileno(), CLONE_NEWNS)
        else:
            libc.call("unshare", CLONE_NEWNS)
            (trial / RECORD).write_bytes(pickle.dumps(_Tree(plan, trial).build(cwd)))
            lock.write(str(os.getpid()))
    os.chroot(trial / "root")
    os.chdir(cwd)


def overlays_of(trial: Path) -> Overlays:
    """Return the mounts recorded for the trial with this scratch folder, or an empty dict if it has none."""
    record = trial / RECORD
    return pickle.loads(record.read_bytes()) if record.exists() else {}


def takes_write(path: Path, overlays: Overlays) -> bool:
    """Return whether a write to this path, which has no links in it, would land in an overlay."""
    top = nearest(path, overlays)
    if not top or not overlays[top]:
        return False
    return all(can_copy_up(step) for step in (path, *path.parents) if top in step.parents)


def can_copy_up(path: Path) -> bool:
    """Return whether an overlay can copy this path into its upper layer, as it must before any change.

    A user namespace knows one user and one group, and cannot copy a file or folder of any other.
    """
    if os.geteuid() == 0 or not os.path.lexists(path):
        return True
    status = path.lstat()
    return (status.st_uid, status.st_gid) == (os.geteuid(), os.getegid())


def can_overlay(folder: Path, plan: Plan) -> bool:
    """Return whether an overlay may be laid on this folder, judging by the table of mounts alone.

    Any mount on the way to the folder could be dead, so each of those must be of a safe type too.
    """
    if plan.kind != "mounts" or any(type_at(own, plan.mounts) not in LOCAL for own in (plan.scratch, plan.cache_layer)):
        return False
    point = nearest(folder, plan.mounts)
    if not point or plan.mounts[point].read_only or nearest(folder, (*KERNELS_OWN, *plan.writable)):
        return False
    on_the_way = [above for above in point.parents if above in plan.mounts and above != ROOT]
    return all(plan.mounts[step].type in BEAR_AN_OVERLAY for step in (point, *on_the_way))


def layer_name(folder: Path) -> str:
    return hashlib.sha256(bytes(folder)).hexdigest()[:12]


class _Tree:
    """The trial's copy of the file tree, which is built under `root` in its scratch folder."""

    def __init__(self, plan: Plan, trial: Path) -> None:
        self._plan, self._trial = plan, trial
        self._overlays: Overlays = {}

    def build(self, cwd: Path) -> Overlays:
        """Mount the trial's tree, and return where it has overlays.

        An overlay hides the mounts below it, so the tree is laid from the top down, and those mounts are bound again.
        """
        plan = self._plan
        (self._trial / "root").mkdir()
        self._bind(ROOT)
        _mount("none", self._twin(ROOT), flags=MS_UNBINDABLE)  # Or the tree would hold itself, inside its scratch.
        waiting = sorted({ROOT, *plan.mounts, *plan.writable, *plan.overlaid_caches, *self._own_folders(cwd)})
        while waiting:
            folder = heapq.heappop(waiting)
            with contextlib.suppress(OSError):  # What cannot be reached is left as its parent shows it.
                for inner in self._cover(folder):
                    if inner not in waiting:
                        heapq.heappush(waiting, inner)
        if not nearest(SHARED_MEMORY, plan.writable):
            self._cover_shared_memory()
        self._bind_sockets()
        return self._overlays

    def _own_folders(self, cwd: Path) -> list[Path]:
        """Return those of `cwd` and the home folder that need a separate overlay, though they are no mount points.

        Then no folder above them has to be copied, and a working folder inside a cache is not taken for part of it.
        """
        folders = [cwd] if nearest(cwd, self._plan.overlaid_caches) else []
        if os.geteuid():
            folders += [cwd, Path.home()]
        safe = [folder for folder in folders if can_overlay(folder, self._plan)]
        return [folder for folder in safe if folder.resolve() == folder and can_copy_up(folder)]

    def _cover(self, folder: Path) -> list[Path]:
        """Lay an overlay on the folder if it can take one. Return any subfolders to cover in its place.

        Those are needed because only root may lay an overlay on a folder that has mounts in it.
        """
        plan = self._plan
        if folder in plan.mounts or folder in plan.writable:
            if self._is_hidden(folder):
                self._bind(folder)
            self._overlays[folder] = False
        if not can_overlay(folder, plan):
            return []
        if folder in plan.overlaid_caches:
            self._cover_cache(folder)
            return []
        try:
            self._overlay(folder, folder, self._trial / "files" / layer_name(folder), self._trial / "work")
        except OSError:
            if not any(folder in point.parents for point in plan.mounts):
                raise
            inside = [inner for inner in folder.iterdir() if inner not in plan.mounts]
            return [inner for inner in inside if not inner.is_symlink() and inner.is_dir()]
        return []

    def _cover_cache(self, folder: Path) -> None:
        """Overlay a cache folder with an upper layer that outlives the trial.

        The lower layer is the trial's overlaid tree if possible, since that has the files that a launch line prepared.
        """
        upper, work = self._plan.overlaid_caches[folder], self._plan.cache_layer / CACHE_WORK / self._trial.name
        self._twin(folder).mkdir(parents=True, exist_ok=True)
        # Overlays stack only two deep, and a container's root is one. A mount that fails spoils its work folder.
        for attempt, lower in {"stacked": self._twin(folder), "alone": folder}.items():
            with contextlib.suppress(OSError):
                self._overlay(folder, lower, upper, work / attempt)
                return
        upper.mkdir(parents=True, exist_ok=True)
        if not folder.exists():
            _mount(str(upper), self._twin(folder), flags=MS_BIND)

    def _cover_shared_memory(self) -> None:
        """Overlay /dev/shm with a layer in memory, since loaders and NCCL pass data through it."""
        memory = self._trial / "memory"
        memory.mkdir()
        _mount_memory(memory)
        self._overlay(SHARED_MEMORY, self._plan.scratch / REAL_SHARED_MEMORY, memory / "files", memory / "work")

    def _bind_sockets(self) -> None:
        """Bind each Unix socket into the tree, since an overlay shows sockets but connects to none.

        CUDA's MPS and the directory of users need theirs.
        """
        for name in set(re.findall(rb" (/.*)", Path("/proc/net/unix").read_bytes())):
            path = Path(os.fsdecode(name))
            if self._is_hidden(path):
                with contextlib.suppress(OSError):
                    self._bind(path.resolve())

    def _is_hidden(self, path: Path) -> bool:
        """Return whether the nearest mount at or above this path is an overlay, which hides mounts and sockets."""
        top = nearest(path, self._overlays)
        return bool(top and self._overlays[top])

    def _twin(self, path: Path) -> Path:
        """Return where a real path lies in the trial's tree, as seen before the chroot."""
        return self._trial / "root" / path.relative_to(ROOT)

    def _bind(self, path: Path) -> None:
        _mount(str(path), self._twin(path), flags=MS_BIND | MS_REC)

    def _overlay(self, folder: Path, lower: Path, upper: Path, work_within: Path) -> None:
        """Mount, at `folder` in the trial's tree, an overlay that reads from `lower` and writes to `upper`."""
        work = work_within / layer_name(folder)
        upper.mkdir(parents=True, exist_ok=True)
        work.mkdir(parents=True, exist_ok=True)
        options = ["volatile", "index=off", "userxattr" if os.geteuid() else "redirect_dir=on"]
        with contextlib.ExitStack() as opened:
            for role, path in {"lowerdir": lower, "upperdir": upper, "workdir": work}.items():
                descriptor = os.open(path, os.O_PATH | os.O_DIRECTORY)
                opened.callback(os.close, descriptor)
                options.append(f"{role}=/proc/self/fd/{descriptor}")  # A path could hold a comma.
            _mount("overlay", self._twin(folder), "overlay", options=",".join(options))
        (work / "work").chmod(0o700)  # so that it can be removed
        self._overlays[folder] = True


def _copy_of_mounts(folder: Path) -> int:
    """Clone the mounts at and below a folder, detached, and return the clone's file descriptor."""
    return libc.call("syscall", OPEN_TREE, AT_FDCWD, bytes(folder), OPEN_TREE_CLONE | AT_RECURSIVE)


def _mount_memory(target: Path) -> None:
    """Mount a tmpfs as large as the real /dev/shm, so that a job which would not fit there fails here."""
    room = os.statvfs(SHARED_MEMORY)
    _mount("tmpfs", target, "tmpfs", options=f"size={room.f_blocks * room.f_frsize}")


def _mount(source: str, target: Path, kind: str = "", flags: int = 0, options: str = "") -> None:
    libc.call("mount", os.fsencode(source), bytes(target), kind.encode(), flags, options.encode())
