"""The guard: a trial reads the user's files and other machines, and changes neither.

`entry.py` is the way in. A launcher is confined once, before it imports anything of the user's, and each trial that it
forks gets a scratch layer of its own.

| What is kept | By the kernel | From Python, so that the script can go on |
|---|---|---|
| Files | `overlay.py`, or Landlock with `file_calls.py` | `view.py`, `redirects.py`, `caches.py` |
| Other machines | `connections.py` | `clients.py`, `trackers.py` |
| Other processes | `signals.py` | |

`monitor.py` decides the system calls that `seccomp.py` holds, and `trial.py` is the node's side of it all.
"""
