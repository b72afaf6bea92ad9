"""Does what users do first with an installed package, on any system. Pass it examples/model.ckpt.

The install tests and the release workflow run it outside the checkout. It needs only PyTorch.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import tensorferry

FERRY = shutil.which("ferry", path=sysconfig.get_path("scripts"))
NAME = "modèle 模型.ckpt"

APP = """
import sys, torch
torch.cuda.set_device(3)
image = torch.load(sys.argv[1])["state_dict"]["best_image"]
torch.nn.Linear(2, 2).cuda()(torch.ones(2, device="cuda")).sum().backward()
print((image + torch.ones(1).cuda(3)).device, sys.argv[2] == 'a "b" \\\\')
sys.exit(7)
"""


def ferry(*words, status=0, command=(FERRY,)):
    done = subprocess.run([*command, *words], capture_output=True, encoding="utf-8", check=False)
    assert done.returncode == status, done
    return done.stdout + done.stderr


def use_the_command():
    assert "cuda:3" in ferry("devices", NAME, command=(sys.executable, "-m", "tensorferry"))
    ferry("edit", NAME, "--map", "cuda:3=cuda:0", "--drop", "**/*_image", "-o", "deploy.ckpt")
    assert {row.device for row in tensorferry.inspect("deploy.ckpt")} == {"cpu", "cuda:0"}
    ferry("edit", "deploy.ckpt", "--to", "cpu", "--in-place")
    assert {row.device for row in tensorferry.inspect("deploy.ckpt")} == {"cpu"}
    assert ferry("verify", NAME).startswith(f"{NAME}: ok")
    assert "torch" not in sys.modules


def load_and_save():
    import torch

    expected = torch.load(NAME, map_location="cpu")["state_dict"] | {"large": torch.rand(5_000_000)}
    tensorferry.save(expected, "é.pt")
    tensorferry.save_async(tensorferry.load("é.pt", mmap=True), "é.pt").result()
    with open("é.pt", "rb") as file:
        results = [torch.load("é.pt"), tensorferry.load("é.pt"), tensorferry.load(file)]
    for result in results:
        torch.testing.assert_close(result, expected, rtol=0, atol=0)

    with tempfile.NamedTemporaryFile(dir=".", delete=False) as file:
        tensorferry.save({"step": 1}, file.name)
        assert torch.load(file) == tensorferry.load(Path(file.name).resolve().as_uri()) == {"step": 1}
    for kind in (b"PosixPath", b"WindowsPath"):
        Path("path.pkl").write_bytes(b"\x80\x02cpathlib\n%s\n(Vrun\ntR." % kind)
        assert tensorferry.load("path.pkl").name == "run"


def run_a_program():
    Path("app.py").write_text(APP)
    words = ("python", "app.py", NAME, 'a "b" \\')
    assert ferry("run", "--map", "cuda=cpu", *words, status=7).startswith("cpu True")
    if sys.platform == "win32":
        assert "cannot be simulated on Windows" in ferry("run", *words, status=1)
    else:
        assert ferry("run", *words, status=7).startswith("cuda:0 True")


def main(example):
    assert Path(tensorferry.__file__).is_relative_to(sysconfig.get_path("platlib"))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.chdir(folder)
        shutil.copyfile(example, NAME)
        use_the_command()
        load_and_save()
        run_a_program()
        os.chdir(example.parent)
    print("The main job works.")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
