"""Run each page's `sh` blocks in order, as one script. A page that needs a cluster gets its own sandbox."""

import os
import re
import subprocess
import sysconfig
from pathlib import Path

import pytest

from tests.support.helm import find_helm
from tests.support.pages import PAGES, ROOT, blocks

pytestmark = pytest.mark.extra

ON_STOCK = "<!-- sandbox: stock -->"
# The tests are already running under make, in the environment that a page would activate.
_PRELUDE = """
set -o pipefail
make() { command make --dry-run "$@"; }
kubectl() { test -f "$KUBECONFIG" && command kubectl "$@"; }
source() { test "$*" = .venv/bin/activate; }
exits() { local want=$1 got=0; shift; eval "$1" || got=$?; [ $got = $want ]; }
"""


def script_of(page):
    text = "".join(blocks(page, "sh")).replace("\\\n", " ")
    return re.sub(r"(?m)^(.*?)\s+# exits (\d)$", lambda line: f"exits {line[2]} {_quoted(line[1])}", text)


def _quoted(command):
    return "'" + command.replace("'", "'\\''") + "'"


def needs_a_cluster(script):
    lines = [line for line in script.splitlines() if not line.startswith("everynode sandbox")]
    commands = [command for line in lines for command in line.split("|")]
    offline = re.compile(r"everynode (check|explain|plan)\b.* -f |helm (template|lint)")
    return any(
        re.search(r"\b(kubectl|helm|everynode) ", each) and not offline.search(each) for each in commands
    )


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh")], ids=lambda page: page.name)
def test_the_commands_of_a_page_work(page, tmp_path):
    # Links stand in for the checkout, so that the files which commands write do not land in it.
    for name in ("charts", "examples", "Makefile", "pyproject.toml", "constraints.txt"):
        (tmp_path / name).symlink_to(ROOT / name)
    script = script_of(page)
    command = ["bash", "-exc", _PRELUDE + script]
    if needs_a_cluster(script):
        command = [
            "everynode",
            "sandbox",
            *(["--stock"] if ON_STOCK in page.read_text() else []),
            "--",
            *command,
        ]
    path = os.pathsep.join((sysconfig.get_path("scripts"), str(Path(find_helm()).parent), os.environ["PATH"]))
    homes = {f"HELM_{part}_HOME": str(tmp_path / "helm") for part in ("CACHE", "CONFIG", "DATA")}
    result = subprocess.run(
        command,
        cwd=tmp_path,
        env={**os.environ, **homes, "PATH": path},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout[-6000:]
