import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from topwork.service.cli import main, serving

ROOT = Path(__file__).parents[1]
PACKAGES = ["finetune", "baselines", "service"]


def test_the_wheel_holds_every_source_file_under_one_name(tmp_path):
    source = tmp_path / "source"
    for name in "src", *PACKAGES:
        shutil.copytree(ROOT / name, source / name, symlinks=True)
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, source)
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path]
    subprocess.run(command, cwd=source, check=True, capture_output=True)

    (wheel,) = tmp_path.glob("*.whl")
    held = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    modules = [path.relative_to(ROOT) for name in PACKAGES for path in (ROOT / name).rglob("*.py")]
    expected = [*modules, "__init__.py", "__main__.py", "py.typed"]
    expected += [path.relative_to(ROOT) for path in ROOT.glob("service/*/templates/*")]
    assert held == {f"topwork/{Path(path).as_posix()}" for path in expected}


@pytest.mark.parametrize("command", ["serve", "worker", "jobs list"])
def test_a_command_that_needs_an_extra_names_it(command, monkeypatch, capsys):
    monkeypatch.setattr(serving, "find_spec", lambda name: None)
    assert main(command.split()) == 2
    assert '".[serve]"' in capsys.readouterr().err
