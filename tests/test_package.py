import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from topwork import Recipe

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


def test_the_manual_describes_every_option():
    documented = set(re.findall(r"`--([a-z0-9-]+)", (ROOT / "docs" / "options.md").read_text()))
    assert documented >= {name.replace("_", "-") for name in Recipe.model_fields}
