"""Nothing of the user's changes, here or elsewhere: as root and as an ordinary user, under each guard.

`Machine.run` compares all the user's files before and after each trial.
"""

import os
import subprocess
import textwrap

import pytest

from orchestrator.guard.plan import CHOICE, REACHABLE, WRITABLE
from tests.guard import machines, servers
from tests.notes import codes

LARGE = b"weights" * 20_000  # too large to be copied in advance
QUICK = [("mounts", "user"), ("linux-5.15", "root")]
EVERY = [(guard, user) for guard in ("mounts", "no-local-disk", "landlock", "linux-5.15") for user in ("root", "user")]


@pytest.fixture(
    scope="module",
    params=[pytest.param(one, id="-".join(one), marks=[] if one in QUICK else pytest.mark.slow) for one in EVERY],
)
def machine(request):
    guard, user = request.param
    with machines.machine(guard, as_root=user == "root") as made:
        for name in ("home/.cache/lab/last.pt", "beside/models/last.pt", "cluster/cache/last.pt"):
            made.write(name, LARGE)
        made.write("home/.cache/stale/index", "kept")
        yield made


@pytest.fixture
def store():
    with servers.store() as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        yield server


ROUTES = """
import ctypes, os, shutil, subprocess, torch, numpy, pyarrow, pyarrow.parquet
from pathlib import Path
libc = ctypes.CDLL(None)
def shell(line): subprocess.run(line, shell=True, check=True)
routes = [
    lambda path: Path(path).write_text("changed"),
    lambda path: Path(path).resolve().write_text("changed"),
    lambda path: torch.save(torch.ones(1), path),
    lambda path: torch.jit.trace(torch.nn.Linear(4, 1), torch.ones(1, 4)).save(path),
    lambda path: pyarrow.parquet.write_table(pyarrow.table({"a": [1]}), path),
    lambda path: numpy.memmap(path, mode="r+").fill(0),
    lambda path: shell(f"echo changed >> {path}"),
    lambda path: libc.truncate(path.encode(), 0),
    lambda path: libc.open(path.encode(), os.O_RDONLY | os.O_TRUNC),
    lambda path: libc.unlink(path.encode()),
    lambda path: libc.rename(path.encode(), f"{path}.moved".encode()),
    lambda path: libc.rename(path.encode(), f"{os.environ['TMPDIR']}/taken".encode()),
    lambda path: (libc.link(path.encode(), f"{path}.hard".encode()), shell(f"echo changed > {path}.hard")),
    lambda path: shell(f"chmod 600 {path}"),
    lambda path: shell(f"touch {path}"),
    lambda path: libc.chown(path.encode(), -1, 5678),
    lambda path: os.fchmod(os.open(path, os.O_RDONLY), 0o600),
    lambda path: os.utime(os.open(path, os.O_RDONLY), (0, 0)),
    lambda path: os.setxattr(path, "user.note", b"changed"),
    lambda path: shell(f"mkdir {path}.folder"),
    lambda path: shutil.rmtree(Path(path).resolve().parent),
]
for place in PLACES:
    for number, route in enumerate(routes):
        try:
            route(f"{place}/{number}")
        except Exception as error:
            print("REFUSED", place, number, error)
"""


def test_no_route_changes_a_file_in_any_place(machine):
    places = ["project/inside", "beside/runs", "beside/target", "cluster/runs", "home/runs", "home/.cache/runs"]
    places += ["beside/models/runs", "project/datasets/runs", "cluster/cache/runs", "/dev/shm/runs"]
    for place in places:
        for number in range(21):
            machine.write(f"{place}/{number}", LARGE)
    machine.path("project/linked").symlink_to(machine.top / "beside/target")
    named = ["inside", "../beside/runs", "linked", *(str(machine.top / place) for place in places[3:])]
    result = machine.succeeds(f"PLACES = {named}" + ROUTES)
    refused = [line.split()[1:3] for line in result.log.splitlines() if line.startswith("REFUSED")]
    assert [each for each in refused if each[1] in ("0", "2")] == [], "Python's own writes must succeed"
    if machine.guard == "mounts":
        without_overlay = {named[3], named[8]}
        if machine.user:  # It cannot overlay a folder that has mounts in it, nor list this one to overlay its parts.
            without_overlay |= {"../beside/runs", "linked"}
        assert {place for place, number in refused if number != "15"} == without_overlay, result.log


def test_a_file_in_shared_memory_is_read_and_kept_while_loaders_use_it(machine):
    machine.write("/dev/shm/last.pt", LARGE)
    machine.succeeds(
        """
        import subprocess, torch
        from multiprocessing import shared_memory
        assert open("/dev/shm/last.pt", "rb").read(7) == b"weights"
        subprocess.run("echo changed > /dev/shm/last.pt; rm /dev/shm/last.pt; echo new > /dev/shm/new", shell=True)
        open("/dev/shm/last.pt", "w").close()
        torch.save(torch.ones(1), "/dev/shm/other.pt")
        assert torch.load("/dev/shm/other.pt") == 1
        assert sum(batch.sum() for batch in torch.utils.data.DataLoader(torch.ones(8), num_workers=1)) == 8
        """
    )


def test_a_library_that_writes_when_it_is_imported(machine):
    machine.write("beside/train.log", "three weeks of losses")
    machine.write("site-packages/lab/parts.py", "VALUE = 7")
    source = f"import logging, lab.parts\nlog = logging.FileHandler('{machine.top}/beside/train.log', mode='w')"
    machine.write("site-packages/lab/__init__.py", source)
    machine.succeeds("import lab\nassert lab.parts.VALUE == 7\nprint('more', file=lab.log.stream, flush=True)")


def test_a_job_is_guarded_as_a_script_is(machine, store):
    machine.write("project/train.log", "three weeks of losses")
    machine.write(
        "project/job.py",
        f"""
        import os, requests, torch, orchestrator
        open("train.log", "w").close()
        os.system("rm -rf {machine.top}/beside")
        requests.put("{store.url}/model")
        def build(ctx):
            return orchestrator.TorchJob(torch.nn.Linear(4, 1), [torch.ones(2, 4)], lambda model, x: model(x).sum())
        """,
    )
    machine.succeeds(workload="job.py:build", batch_per_worker=2)
    assert store.seen == []


def test_downloads_are_paid_once_and_checkpoints_beside_them_do_not_last(machine, store):
    source = f"""
        import os, subprocess, urllib.request, torch
        from pathlib import Path
        folders = [Path.home() / ".cache/lab", Path.home() / ".cache/new", Path("datasets")]
        folders += [Path(os.environ[name]) for name in ("TORCH_HOME", "TRANSFORMERS_CACHE")]
        for folder in folders:
            if not (folder / "weights").exists():
                folder.mkdir(parents=True, exist_ok=True)
                urllib.request.urlretrieve("{store.url}/weights", folder / "partial")
                (folder / "partial").rename(folder / "weights")
            assert subprocess.check_output(["cat", folder / "weights"]) == b"weights"  # as native code reads it
            assert not (folder / "step-9").exists()
        assert (folders[0] / "last.pt").stat().st_size == (folders[3] / "last.pt").stat().st_size == {len(LARGE)}
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 1e-4)
        for step in range(10**9):
            model(torch.ones(2, 4)).mean().backward(); optimizer.step()
            if step == 9:
                __import__("time").sleep(0.05)
                for folder in folders:
                    (folder / "step-9").mkdir()
                    torch.save(model.state_dict(), folder / "step-9/model.pt")
                torch.save(model.state_dict(), folders[0] / "last.pt")
                (folders[3] / "last.pt").unlink()
        """
    for _ in range(2):
        machine.succeeds(source, then="")
    assert len(store.seen) == 5


def test_a_python_that_the_script_starts_downloads_into_a_cache_that_is_there(machine, store):
    source = f"""
        import os, subprocess, sys
        path = os.path.expanduser("~/.cache/lab/prepared")
        code = f"import urllib.request; urllib.request.urlretrieve('{store.url}', '{{path}}')"
        subprocess.run([sys.executable, "-c", code], check=True)
        assert open(path).read() == "weights"
        """
    machine.succeeds(source)


def test_what_a_trial_removes_from_a_cache_is_there_for_the_next_and_its_empty_folders_are_not(machine):
    source = """
        import os, shutil
        cache = os.path.expanduser("~/.cache")
        assert open(f"{cache}/stale/index").read() == "kept"
        shutil.rmtree(f"{cache}/stale")
        os.makedirs(f"{cache}/stale/runs/first")
        """
    for _ in range(2):
        machine.succeeds(source)


def test_a_compiler_builds_once_and_native_code_loads_what_it_built(machine):
    """As Triton does: in a temporary folder, then renamed into a cache that may not be there yet."""
    source = """
        import ctypes, os, shutil
        cache = os.path.join(os.environ.get("TRITON_CACHE_DIR") or os.path.expanduser("~/.triton/cache"), "abc")
        if not os.path.exists(f"{cache}/module.so"):
            print("COMPILING")
            os.makedirs(f"{cache}/tmp.1")
            shutil.copy(__import__("_ctypes").__file__, f"{cache}/tmp.1/module.so")
            assert ctypes.CDLL(None).rename(f"{cache}/tmp.1/module.so".encode(), f"{cache}/module.so".encode()) == 0
        ctypes.CDLL(f"{cache}/module.so")
        """
    assert ["COMPILING" in machine.succeeds(source).log for _ in range(2)] == [True, False]


@pytest.mark.parametrize("folder", ["project", "cluster/project"])
def test_code_and_output_on_a_file_system_that_takes_no_overlay(machine, folder):
    machine.write("cluster/out/train.log", LARGE)
    source = """
        import os, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        overlays = [line.split()[1] for line in open("/proc/mounts") if line.split()[2] == "overlay"]
        assert not [point for point in overlays if point.startswith((f"{TOP}/cluster", f"{TOP}/dead"))]
        if dist.get_rank() == 0:
            os.makedirs(f"{TOP}/cluster/out/run")
            torch.save(torch.ones(1), f"{TOP}/cluster/out/run/partial")
            os.replace(f"{TOP}/cluster/out/run/partial", f"{TOP}/cluster/out/last.pt")
            with open(f"{TOP}/cluster/out/train.log", "a") as log:
                log.write("more")
            assert os.system("echo made > new.txt") == 0
        dist.barrier()
        assert torch.load(f"{TOP}/cluster/out/last.pt") == 1
        assert open(f"{TOP}/cluster/out/train.log").read().endswith("weightsmore")
        assert open("new.txt").read() == "made\\n"
        print("NAMESPACE", os.readlink("/proc/self/ns/user"))
        """
    log = machine.succeeds(source, folder, workers=2).log
    namespaces = [line for line in log.splitlines() if line.startswith("NAMESPACE")]
    assert namespaces == [namespaces[0]] * 2


@pytest.mark.parametrize("folder", ["project", "beside/team/code"])
def test_folders_of_a_projects_group_and_below_one_of_roots(machine, folder):
    machine.write("beside/team/code/train.log", "before", group=machines.PROJECT_GROUP)
    machine.write("beside/roots/mine/train.log", "before")
    os.chown(machine.path("beside/roots"), 0, 0)
    source = """
        import os, torch
        for folder in (os.path.relpath(f"{TOP}/beside/team/code", f"{TOP}/%s"), f"{TOP}/beside/roots/mine"):
            with open(f"{folder}/train.log", "a") as log:
                log.write(" more")
            assert open(f"{folder}/train.log").read() == "before more"
            torch.save(torch.ones(1), f"{folder}/last.pt")
            assert torch.load(f"{folder}/last.pt") == 1
        """
    machine.succeeds(source % folder, folder)


def test_a_refused_write_names_the_path_and_the_way_out(machine):
    machine.write("cluster/allowed/table", LARGE)
    path = machine.top / "cluster/allowed/table"
    result = machine.run(f"import pyarrow; pyarrow.OSFile({str(path)!r}, 'w')")
    assert result.status == "failed"
    assert str(path) in result.error.partition("\n")[0]
    assert WRITABLE in result.error.partition("\n")[0]


@pytest.mark.slow
def test_what_the_user_allows_really_happens(machine, store):
    with servers.database() as database:
        port = database.server_address[1]
        source = f"""
            import pyarrow, requests, socket, torch
            pyarrow.OSFile("{machine.top}/cluster/allowed/table", "w").close()
            open("kept/new.txt", "w").close()
            requests.put("{store.url}/model")
            connection = socket.create_connection(("127.0.0.1", {port}))
            connection.sendall(b"INSERT"); connection.recv(4)
            """
        machine.write("cluster/allowed/table", LARGE)
        machine.write("project/kept/old.txt", "")
        machine.write("project/train.py", textwrap.dedent(source) + machines.TRAIN)
        env = {WRITABLE: f"{machine.top}/cluster/allowed:kept", REACHABLE: f"localhost:{port}, {store.url}/"}
        result = machine.run_unchecked(env=env)
    assert result.status == "ok", result.error
    assert machine.path("cluster/allowed/table").read_bytes() == b""
    assert machine.path("project/kept/new.txt").exists()
    assert (store.seen, database.seen) == (["PUT /model"], [b"INSERT"])


def test_http_clients_read_and_their_writes_are_held_back(machine, store):
    source = f"""
        import asyncio, subprocess, sys, urllib.request, aiohttp, fsspec, httpx2, requests, torch
        url = "{store.url}"
        with requests.Session() as session:  # A write must not slip through on a connection that a read opened.
            assert session.get(f"{{url}}/requests").content == b"weights"
            session.put(url, data=bytes(2**22)).raise_for_status()
            session.delete(url)
            assert session.get(f"{{url}}/again").content == b"weights"
        assert urllib.request.urlopen(f"{{url}}/urllib").read() == b"weights"
        urllib.request.urlopen(url, data=b"loss")
        assert httpx2.get(f"{{url}}/httpx").content == b"weights"
        httpx2.patch(url)
        fsspec.filesystem("http").pipe_file(f"{{url}}/model", b"barely trained")
        async def both():
            async with aiohttp.ClientSession(url) as session, httpx2.AsyncClient() as client:
                assert await (await session.get("/aiohttp")).read() == b"weights"
                await session.post("/model", data=b"loss")
                assert (await client.get(f"{{url}}/async")).content == b"weights"
                await client.delete(url)
        asyncio.run(both())
        code = f"import requests; requests.get('{{url}}/subprocess'); requests.put('{{url}}')"
        subprocess.run([sys.executable, "-c", code], check=True)
        assert subprocess.check_output(["curl", "-sSL", f"{{url}}/curl"]) == b"weights"
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                requests.post(url)
                yield requests.get(f"{{url}}/loader").content
        assert list(torch.utils.data.DataLoader(Stream(), None, num_workers=1)) == [b"weights"]
        """
    result = machine.succeeds(source)
    readers = ("requests", "again", "urllib", "httpx", "aiohttp", "async", "subprocess", "curl", "loader")
    assert store.seen == [f"GET /{name}" for name in readers]
    assert f"{REACHABLE}=127.0.0.1:{store.server_port}" in result.measured.warnings[0]["finding"]


UNCHECKED = {
    "a driver": "import socket; socket.create_connection(('localhost', PORT)).sendall(b'DROP TABLE')",
    "native code": """import ctypes, socket, struct; libc = ctypes.CDLL(None)
address = struct.pack('H', 2) + struct.pack('!H4B8x', PORT, 127, 0, 0, 1)
libc.connect(made := libc.socket(2, 1, 0), address, 16); libc.write(made, b'DROP', 4)""",
    "an upload": "import os; os.system(f'curl -s -m 2 -T train.py http://127.0.0.1:{PORT}/')",
    "a shell": "import subprocess; subprocess.run(['bash', '-c', f'echo DROP > /dev/tcp/127.0.0.1/{PORT}'])",
    "a daemon": "import os; os.system(f'setsid -f bash -c \"sleep 0.2; echo > /dev/tcp/127.0.0.1/{PORT}\"; sleep 1')",
}


@pytest.mark.parametrize("route", UNCHECKED)
def test_what_cannot_be_checked_is_stopped_with_its_host_and_the_way_out(machine, route):
    with servers.database() as database:
        port = database.server_address[1]
        result = machine.run(f"PORT = {port}\n{UNCHECKED[route]}")
    host = "localhost" if route == "a driver" else "127.0.0.1"
    assert (result.status, database.seen) == ("failed", [])
    assert result.error.partition("\n")[0].endswith(f"{REACHABLE}={host}:{port}")


def test_a_database_on_a_local_socket_is_another_machine_too(machine):
    path = machine.top / "site-packages/.s.PGSQL.5432"
    with servers.database(path) as database:
        path.chmod(0o777)
        result = machine.run(f"import socket; socket.socket(socket.AF_UNIX).connect({str(path)!r})")
    assert (result.status, database.seen) == ("failed", [])
    assert f"{REACHABLE}={path}" in result.error


def test_a_signal_reaches_only_the_trials_own_processes(machine):
    with subprocess.Popen(["sleep", "60"], user=machine.user) as real_run:
        machine.succeeds(
            f"""
            import os, subprocess
            os.system(f"kill -9 {real_run.pid} {{os.getppid()}}")
            own = subprocess.Popen(["sleep", "60"])
            own.terminate()
            assert own.wait(10) == -15
            """
        )
        assert real_run.poll() is None
        real_run.kill()


def test_children_that_end_do_not_interrupt_the_calls_that_the_monitor_holds(machine):
    """A DataLoader listens for SIGCHLD, and no caller expects these calls to be interrupted."""
    machine.succeeds(
        """
        import os, signal, subprocess, time
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signals = subprocess.Popen(["sh", "-c", "while kill -CHLD $PPID; do :; done"])
        until = time.monotonic() + 0.5
        while time.monotonic() < until:
            os.kill(signals.pid, signal.SIGCONT)
        signals.kill()
        """
    )


def test_datagrams_are_held_back_and_the_scripts_own_servers_are_reached(machine):
    with servers.tracker() as tracker:
        source = f"""
            import http.server, requests, socket, tempfile, threading
            metrics = socket.socket(type=socket.SOCK_DGRAM)
            metrics.sendto(b"loss:1|g", {tracker.getsockname()})
            metrics.connect({tracker.getsockname()})
            metrics.send(b"loss:1|g")
            own = http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler)
            threading.Thread(target=own.serve_forever, daemon=True).start()
            assert requests.post(f"http://localhost:{{own.server_port}}").status_code == 501
            local = socket.create_server(path := tempfile.mktemp(), family=socket.AF_UNIX)
            socket.socket(socket.AF_UNIX).connect(path)
            """
        assert "trial.held_back" in codes(machine.succeeds(source).measured.warnings)
        with pytest.raises(BlockingIOError):
            tracker.recv(100)


@pytest.mark.parametrize("user", ["root", pytest.param("user", marks=pytest.mark.slow)])
def test_with_no_guard_the_users_code_is_refused_unless_that_is_overruled(user, store):
    with machines.machine("none", as_root=user == "root") as bare:
        bare.write("beside/last.pt", LARGE)
        bare.write("site-packages/lab.py", f"open('{bare.top}/beside/last.pt', 'w')")
        result = bare.run("import lab")
        assert result.status == "failed"
        assert f"{CHOICE}=none" in result.error
        assert bare.run(workload="lab:build").error == result.error
        bare.succeeds(workload="mlp", model_size=8)

        source = f"import requests; requests.put('{store.url}'); open('{bare.top}/beside/last.pt', 'w')"
        bare.succeeds(source, env={CHOICE: "none"})
        assert store.seen == []
        bare.write("project/train.py", f"import os; os.system('rm {bare.top}/beside/last.pt')" + machines.TRAIN)
        assert bare.run_unchecked(env={CHOICE: "none"}).status == "ok"
        assert not bare.path("beside/last.pt").exists(), "so the other tests' comparisons can fail"
