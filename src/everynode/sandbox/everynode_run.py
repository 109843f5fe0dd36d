"""Runs `everynode run` as a child process of a sandbox."""

import os
import sys
from collections.abc import Mapping, Sequence
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from everynode.sandbox.processes import Process, ProcessGroup
from everynode.sandbox.waiting import LOOPBACK, free_port

# -P stops Python from importing modules from the current folder, which could hold anything.
PYTHON_MODULE = (sys.executable, "-P", "-m")
# A program that talks only to a sandbox needs no public certificate authority, and loading them is slow.
NO_PUBLIC_AUTHORITIES = {"SSL_CERT_FILE": os.devnull}


class EverynodeRun(Process):
    """One `everynode run` process, which listens on free loopback ports.

    If it runs the guard, it registers its own webhook, unless the arguments have `--webhook-listen`.
    """

    def __init__(
        self,
        group: ProcessGroup,
        arguments: Sequence[str],
        kubeconfig: Path,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.port = free_port()
        self.url = f"http://{LOOPBACK}:{self.port}"
        self.webhook_address = ""
        added = ["--kubeconfig", str(kubeconfig), "--listen", f"{LOOPBACK}:{self.port}"]
        if "guard" in _components(arguments) and not any(
            word.startswith("--webhook-listen") for word in arguments
        ):
            self.webhook_address = f"{LOOPBACK}:{free_port()}"
            added += [
                "--webhook-listen",
                self.webhook_address,
                "--webhook-url",
                f"https://{self.webhook_address}",
            ]
        command = [*PYTHON_MODULE, "everynode", "run", *added, *arguments]
        super().__init__(group, "everynode", command, {**NO_PUBLIC_AUTHORITIES, **(env or {})})

    def http(self, path: str) -> tuple[int, str]:
        """GET a path from the process, and return the status and the body. Status 0 means no answer."""
        connection = HTTPConnection(LOOPBACK, self.port, timeout=20)
        try:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()
        except (OSError, HTTPException):
            return 0, ""
        finally:
            connection.close()

    def wait_ready(self, timeout: float = 120) -> None:
        self.wait_until(lambda: self.http("/readyz")[0] == 200, "everynode to become ready", timeout)


def _components(arguments: Sequence[str]) -> list[str]:
    """Return the value of `--components`. Without that flag, only the guard matters here."""
    words = [part for argument in arguments for part in argument.split("=", 1)]
    return words[words.index("--components") + 1].split(",") if "--components" in words[:-1] else ["guard"]
