"""`make test-install`: burnish trains when installed from a wheel, and from a git URL, away from the checkout.

Each install gets a new virtual environment that borrows this one's dependencies. The git URL installs HEAD.
"""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(command, cwd=cwd, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout


def check(requirement, folder, model, data):
    venv.create(folder / "venv", symlinks=True)
    python = folder / "venv/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-deps", requirement, cwd=folder)
    # Python reads no .pth file from a folder named in a .pth file, so the editable install stays out of sight.
    (packages,) = folder.glob("venv/lib/python*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    imported = Path(run(python, "-c", "import burnish; print(burnish.__file__)", cwd=folder).strip())
    assert imported.is_relative_to(packages), f"burnish was imported from {imported}"

    flags = ["--model_name_or_path", model, "--dataset_name", data, "--max_steps", "2", "--output_dir", "trained"]
    run(folder / "venv/bin/burnish", "sft", *flags, cwd=folder)
    assert (folder / "trained/model.safetensors").is_file()
    print(f"ok: burnish sft ran from {requirement}")


def main():
    sys.path.insert(0, str(CHECKOUT / "tests"))
    from tiny import save_tiny

    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name).resolve()
        model, data = save_tiny(scratch / "model"), scratch / "train.json"
        data.write_text(json.dumps([{"question": f"{n}+{n}?", "answer": str(2 * n)} for n in range(16)]))
        run(sys.executable, "-m", "build", "--outdir", scratch / "dist", CHECKOUT, cwd=scratch)
        (wheel,) = scratch.glob("dist/*.whl")
        check(wheel, scratch / "wheel", model, data)
        check(f"git+{CHECKOUT.as_uri()}", scratch / "git", model, data)


if __name__ == "__main__":
    main()
