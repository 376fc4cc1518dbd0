"""Watches all kinds of setting in one rank, and resets those that an experiment names."""

import sys
import traceback
from collections.abc import Iterable
from pathlib import Path

from orchestrator.settings import variables
from orchestrator.settings.arguments import Arguments
from orchestrator.settings.cores import Cores
from orchestrator.settings.gradients import Gradients
from orchestrator.settings.places import Places
from orchestrator.settings.switches import Switches
from orchestrator.spec.setting import SettingKey, SettingsSeen, Where
from orchestrator.trial.frames import users_frames
from orchestrator.trial.reporter import Reporter
from orchestrator.trial.trial import Process


class SettingsWatch:
    """Hooks the calls that make settings. Make it before any of the user's code has run, and only one."""

    def __init__(
        self, process: Process, reporter: Reporter, home: Path, folder: Path, resets: Iterable[SettingKey] = ()
    ) -> None:
        """`home` is the sweep's folder, and `folder` the one that the user's files are named from."""
        self._process = process
        self._reporter = reporter
        self._home = home
        self._folder = folder
        keys = frozenset(resets)
        self._arguments = Arguments(keys)
        self._switches = Switches(keys, process.trial.resources.on_gpu)
        self._cores = Cores(keys, process)
        self._gradients = Gradients(keys)
        variables.keep_unset(keys)

    def seen(self) -> SettingsSeen:
        """Return the settings that this rank has, each with the place where it is made. Call it when training ends."""
        try:
            return self._seen()
        except Exception:  # The user's own classes are asked, and may answer anything. The profile holds without.
            traceback.print_exc()
            return SettingsSeen()

    def _seen(self) -> SettingsSeen:
        places = self._places()
        resources = self._process.trial.resources
        settings = self._switches.added_to(list(self._arguments.settings(places)), places)
        settings += self._cores.settings(places)
        settings += variables.settings(places, resources, self._cores.is_bound)
        settings += self._gradients.settings(places, resources.workers)

        loader_workers, span = self._arguments.loader
        loader = places.of_argument("num_workers", loader_workers, span) if loader_workers else Where()
        core_use = self._cores.use(loader_workers, loader or places.of_call(span))
        return SettingsSeen(settings, core_use, list(sys.path))

    def _places(self) -> Places:
        guarded = self._reporter.guarded
        assert guarded
        running = [frame.f_code.co_filename for frame in users_frames()]
        read = [str(self._home / name) for name in sorted(self._reporter.report.read)]
        return Places([*running, *read], self._folder, guarded.as_user_knows)
