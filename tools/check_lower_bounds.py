"""Install every lower bound that pyproject.toml declares, exactly, and run tf2torch on it.

    python tools/check_lower_bounds.py [--python python3.10] [--keep FOLDER]

The wheel is built with the oldest setuptools. One environment has the oldest TensorFlow and torch: it saves a
model in every format, and maps and verifies it. Another has only the oldest dependencies: it reads and migrates
those files. PyPI's torch is a download of some gigabytes.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import tomllib
from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).resolve().parents[1]
USES = Path(__file__).with_name("lower_bounds")


def lowest(requirements):
    """Each `name>=version` as `name==version`. Unlike a resolver, this cannot move up to a release that works."""
    pins = []
    for requirement in map(Requirement, requirements):
        (bound,) = (clause.version for clause in requirement.specifier if clause.operator == ">=")
        requirement.specifier &= f"=={bound}"
        pins.append(str(requirement))
    return pins


def run(*command, **options):
    subprocess.run([str(part) for part in command], check=True, **options)


def environment(python, folder, *packages):
    run(python, "-m", "venv", "--without-pip", folder)
    inside = folder / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
    pip(inside, "install", "--no-compile", *packages)
    return inside


def pip(python, *arguments):
    run(sys.executable, "-m", "pip", "--quiet", "--python", python, *arguments)


def build_wheel(python, work, requirements):
    """From a copy of the tracked files, so that nothing that was built earlier gets in."""
    for name in subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines():
        (work / "tree" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, work / "tree" / name)
    builder = environment(python, work / "build", *requirements)
    pip(builder, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", work / "dist", work / "tree")
    (wheel,) = (work / "dist").glob("*.whl")
    return wheel


def main():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project, extras = declared["project"], declared["project"]["optional-dependencies"]
    oldest = Version(project["requires-python"].removeprefix(">="))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python", default=f"python{oldest}", help="the oldest Python that is declared")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the environments here, for the next run")
    arguments = parser.parse_args()
    python = shutil.which(arguments.python)
    if not python or f" {oldest}." not in subprocess.run([python, "--version"], capture_output=True, text=True).stdout:
        parser.error(f"{arguments.python} is not Python {oldest}. Name one with --python.")

    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        kept = (arguments.keep or work).absolute()
        wheel = build_wheel(python, work, lowest(declared["build-system"]["requires"]))
        (work / "files").mkdir()
        for name, package, pins in (
            ("frameworks", f"{wheel}[all]", lowest(extras["torch"] + extras["tf"] + extras["hashing"])),
            ("dependencies", wheel, lowest(project["dependencies"])),
        ):
            inside = environment(python, kept / name, package, *pins)
            pip(inside, "install", "--no-deps", "--force-reinstall", wheel)  # a kept one has an earlier wheel
            run(inside, "-I", USES / f"{name}.py", cwd=work / "files")
            print(f"OK on Python {oldest}: {' '.join(pins)}", flush=True)


if __name__ == "__main__":
    main()
