"""The package runs when it is installed outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import version
from pathlib import Path

import pytest

from everynode.cli.main import COMMANDS

pytestmark = pytest.mark.extra

CHECKOUT = Path(__file__).parents[3]
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir", "--disable-pip-version-check")


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_"))}
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def package_files(root):
    files = (path for path in root.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(root) for path in files}


def build(source, target):
    run(sys.executable, "-m", "hatchling", "build", f"--target={target}", cwd=source)
    (built,) = (source / "dist").iterdir()
    return built


def wheel(source):
    return build(source, "wheel")


def source_package(source):
    return build(source, "sdist")


def git_url(source):
    return f"git+{source.as_uri()}"


def commit_everything(source):
    """Make the folder a git repository, and return the hash of its one commit."""
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.test", "-c", "commit.gpgsign=false")
    for step in (("init",), ("add", "."), ("commit", "--no-verify", "--message=Everything")):
        run(*git, *step, cwd=source)
    return run("git", "rev-parse", "HEAD", cwd=source).strip()


@pytest.fixture
def source(tmp_path):
    """A copy of the files that the package is built from."""
    source = tmp_path / "source"
    for name in ("src", "release"):
        shutil.copytree(CHECKOUT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(CHECKOUT / name, source)
    return source


def test_a_checkout_names_its_commit_and_never_that_of_a_repository_around_it(source):
    def named():
        shown = run(sys.executable, "-B", "-m", "everynode", "--version", cwd=source / "src")
        return shown.removeprefix(f"everynode {version('everynode')} ").strip()

    commit_everything(source.parent)
    assert named() == "(commit unknown)"
    commit = commit_everything(source)
    assert named() == f"(commit {commit})"
    (source / "README.md").write_text("changed")
    assert named() == f"(commit {commit}-dirty)"


@pytest.mark.parametrize("packaged", [wheel, source_package, git_url])
def test_an_installed_copy_has_every_file_and_both_commands_and_names_its_commit(tmp_path, source, packaged):
    commit = commit_everything(source)
    expected = package_files(source / "src" / "everynode") | {Path("COMMIT")}

    home = tmp_path / "environment"
    venv.create(home, symlinks=True)
    python = home / "bin" / "python"
    (packages,) = home.glob("lib/python*/site-packages")
    # Lends pip and the dependencies. The path file of an editable checkout among them is not read.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    run(
        python,
        "-m",
        "pip",
        "install",
        *OFFLINE,
        "--ignore-installed",
        "--no-compile",
        packaged(source),
        cwd=tmp_path,
    )
    shutil.rmtree(source)

    assert package_files(packages / "everynode") == expected
    imports = "; ".join(f"import everynode.cli.{name}" for name in COMMANDS)
    origin = run(python, "-c", f"{imports}; print(everynode.__file__)", cwd=tmp_path)
    assert Path(origin.strip()).is_relative_to(packages)
    assert run(home / "bin" / "everynode", "--version", cwd=tmp_path).endswith(f" (commit {commit})\n")
    assert "--stock" in run(home / "bin" / "kubectl-everynode", "sandbox", "--help", cwd=tmp_path)
