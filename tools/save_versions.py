"""Install old TensorFlow and Keras versions, and have each write its archive under tests/versions/.

python tools/save_versions.py --folder DIR [VERSION ...]

Each version gets a venv in DIR, of about 1.5 GB. Its Python comes from the PATH or pyenv, or else from conda-forge.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import NamedTuple

TOOLS = Path(__file__).resolve().parent
ARCHIVES = TOOLS.parent / "tests" / "versions"


class Version(NamedTuple):
    python: str
    packages: str
    script: str = "awkward_model.py"
    backend: str = "tensorflow"


_OF_2019 = "protobuf<3.21 h5py<3"
_KERAS1 = Version("3.7", f"keras==1.2.2 tensorflow==1.13.2 theano==1.0.5 numpy<1.17 {_OF_2019}")
_KERAS2 = Version("3.7", f"keras==2.2.4 tensorflow==1.13.2 theano==1.0.5 numpy<1.17 {_OF_2019}")
# What follows a dash shares the venv of what precedes it.
VERSIONS = {
    "keras1.2": _KERAS1._replace(backend="theano"),
    "keras1.2-convolutions": _KERAS1._replace(script="convolutions.py", backend="theano"),
    "keras2.2": _KERAS2,
    "keras2.2-convolutions": _KERAS2._replace(script="convolutions.py", backend="theano"),
    "tf1.15": Version("3.7", f"tensorflow-cpu==1.15.0 numpy<1.19 {_OF_2019}"),
    "tf2.3": Version("3.8", "tensorflow-cpu==2.3.4 protobuf<3.21"),
    "tf2.8": Version("3.10", "tensorflow-cpu==2.8.4 numpy<1.24"),
    "tf2.12": Version("3.10", "tensorflow-cpu==2.12.1 jax<0.4.14"),
    "tf2.13": Version("3.10", "tensorflow-cpu==2.13.1"),
    "tf2.15": Version("3.10", "tensorflow-cpu==2.15.1"),
    "tf2.18": Version("3.10", "tensorflow-cpu==2.18.1 tf-keras==2.18.0"),
    "keras3.0": Version("3.10", "tensorflow-cpu==2.16.2 keras==3.0.5"),
    "keras3.3": Version("3.10", "tensorflow-cpu==2.16.2 keras==3.3.3"),
    "keras3.5": Version("3.10", "tensorflow-cpu==2.16.2 keras==3.5.0"),
    "keras3.8": Version("3.10", "tensorflow-cpu==2.18.1 keras==3.8.0"),
}


def find_python(number, folder):
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    if found := next(pyenv.glob(f"versions/{number}.*/bin/python"), None) or shutil.which(f"python{number}"):
        return found
    conda = shutil.which("micromamba") or shutil.which("conda")
    if not conda:
        sys.exit(f"Python {number} is needed. Install it with pyenv, or install micromamba.")
    prefix = folder / f"python{number}"
    if not prefix.exists():
        subprocess.run([conda, "create", "-y", "-p", prefix, "-c", "conda-forge", f"python={number}"], check=True)
    return prefix / "bin" / "python"


def install(name, folder):
    """Returns the venv's Python."""
    version, venv = VERSIONS[name], folder / name.partition("-")[0]
    python, receipt = venv / "bin" / "python", venv / "installed.txt"
    if not receipt.exists() or receipt.read_text() != version.packages:
        subprocess.run([find_python(version.python, folder), "-m", "venv", "--clear", venv], check=True)
        for packages in (["--upgrade", "pip"], version.packages.split()):
            subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", *packages], check=True)
        receipt.write_text(version.packages)
    return python


def anonymous(member):
    return member.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False)


def save(name, python):
    version = VERSIONS[name]
    with tempfile.TemporaryDirectory() as home:
        files = Path(home, "files")
        files.mkdir()
        settings = {
            "HOME": home,  # old Keras reads its settings from there
            "PYTHONPATH": "",
            "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}",  # TensorFlow 1's converter is a program
            "KERAS_BACKEND": version.backend,
            "THEANO_FLAGS": "cxx=,optimizer=None",
            "TF_USE_LEGACY_KERAS": "1" if "tf-keras" in version.packages else "0",
            "TF_CPP_MIN_LOG_LEVEL": "3",
        }
        script = TOOLS / "versions" / version.script
        subprocess.run([python, script, name], cwd=files, env=os.environ | settings, check=True)
        with tarfile.open(ARCHIVES / f"{name}.tar.xz", "w:xz") as archive:
            for path in sorted(files.iterdir()):
                archive.add(path, path.name, filter=anonymous)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, required=True, help="where the venvs go")
    parser.add_argument("versions", nargs="*", metavar="VERSION", help=f"some of {', '.join(VERSIONS)}")
    arguments = parser.parse_args()
    if unknown := set(arguments.versions) - VERSIONS.keys():
        parser.error(f"unknown version: {', '.join(sorted(unknown))}")
    for name in arguments.versions or VERSIONS:
        save(name, install(name, arguments.folder.resolve()))
        print(f"Wrote {name}.tar.xz")


if __name__ == "__main__":
    main()
