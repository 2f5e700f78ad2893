"""Runs the tests on the oldest and the newest versions that pyproject.toml claims.

    python scripts/test_versions.py [oldest] [newest]

Each set gets an environment of several GB. python3.10 and python3.13 must be on the PATH.
"""

import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
SETS = {
    "oldest": ("python3.10", ["torch==2.7.0", "torchrl==0.8.0", "tensordict==0.8.1"]),
    "newest": ("python3.13", ["torch==2.16.0", "torchrl==0.15.0", "tensordict==0.15.7"]),
}


def passes(name):
    python, pins = SETS[name]
    if not shutil.which(python):
        sys.exit(f"the {name} set needs {python} on the PATH")
    programs = ROOT / f".venv-{name}" / "bin"
    steps = [
        [python, "-m", "venv", programs.parent],
        [programs / "pip", "install", "-q", *pins, "-r", "requirements/test.txt", "-e", ".[all]"],
        [programs / "pytest", "-q", "-n", "2"],
    ]
    return all(subprocess.run(step, cwd=ROOT, check=False).returncode == 0 for step in steps)


if __name__ == "__main__":
    results = {name: passes(name) for name in sys.argv[1:] or SETS}
    for name, passed in results.items():
        print(name, SETS[name][0], *SETS[name][1], "passed" if passed else "FAILED")
    sys.exit(not all(results.values()))
