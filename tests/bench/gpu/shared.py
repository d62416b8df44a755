"""A daemon that parts of the benchmark share, so that few have to start one or import adapters."""

from contextlib import ExitStack
from pathlib import Path

from tests.bench.rig import RANK, Rig, UnbrokenDaemon, control
from tests.support.daemon import Daemon


class SharedDaemon(ExitStack):
    """It runs when a part asks for it, and starts again on the same state for other flags."""

    def __init__(self, rig: Rig, model: Path) -> None:
        super().__init__()
        self.rig = rig
        self._model = model
        self._running: dict[tuple[object, ...], UnbrokenDaemon] = {}
        self._names: list[str] = []

    def serve(self, adapters: int, *flags: object) -> tuple[Daemon, list[str]]:
        """With that many adapters on the device, whose names it returns too."""
        if flags not in self._running:
            self.close()
            common = ("--load-format", "dummy", "--state", f"{self._model}-state")
            daemon = self.rig.serve(*flags, *common, model=self._model)
            self._running[flags] = self.enter_context(daemon)
            self.callback(self._running.clear)
        daemon = self._running[flags]
        self._names += self.rig.add(daemon, adapters - len(self._names), RANK)
        if adapters:
            control(daemon, "preload", *self._names[:adapters])
        return daemon, self._names[:adapters]

    def check(self) -> None:
        """A daemon whose worker has died is stopped, which fails. The next part gets a new one."""
        if any(daemon.deaths for daemon in self._running.values()):
            self.close()
