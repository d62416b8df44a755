"""A real file system of a few megabytes, mounted where only the daemons of one test see it."""

import errno
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.daemon import Daemon


class SmallDisk:
    """A process keeps the mount's namespace alive. `files` is the disk as the test reaches it."""

    def __init__(self, folder, size):
        self.folder = folder
        script = 'mount -t tmpfs -o "size=$1" disk "$2" && echo mounted && exec cat'
        command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh", size, folder]
        self.keeper = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        if self.keeper.stdout.readline() != "mounted\n":
            self.keeper.communicate()
            pytest.skip("this machine allows no mount in a user namespace")
        self.files = Path(f"/proc/{self.keeper.pid}/root{folder}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.keeper.communicate()

    def daemon(self, *arguments, **options):
        daemon = Daemon(*arguments, "--state", self.folder / "state", **options)
        enter = ["nsenter", f"--target={self.keeper.pid}", "--user", "--mount"]
        daemon.command = [*enter, "--preserve-credentials", *daemon.command]
        return daemon

    def fill(self, leaving=0):
        """Another program takes all that is free, but for so many bytes."""
        with open(self.files / "filler", "ab", buffering=0) as filler:
            try:
                while (excess := shutil.disk_usage(self.files).free - leaving) > 0:
                    filler.write(bytes(excess))
            except OSError as error:
                assert error.errno == errno.ENOSPC

    def clear(self):
        (self.files / "filler").unlink()
