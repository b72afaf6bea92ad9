import re
import shlex
from pathlib import Path

import pytest
import torch

from support import ferry, load_tags, paths, save

COMMANDS = ["devices", "ls", "edit", "verify"]
MANUAL = Path(__file__).resolve().parents[2] / "docs" / "commands.md"


@pytest.fixture(autouse=True)
def _checkpoint(_work_in_a_fresh_folder):
    weights = {key: torch.zeros(2) for key in ("encoder.weight", "encoder.bias", "best_image")}
    save({"state_dict": weights}, "model.ckpt", "cuda:3")


def test_the_version():
    assert re.fullmatch(r"ferry \d+\.\d+\.\d+\n", ferry("--version").stdout)


def test_help_lists_every_command_and_is_a_usage_error_only_unasked():
    text = ferry("--help").stdout
    assert all(f"\n  {command} " in text for command in COMMANDS)
    assert ferry("help").stdout == ferry("-h").stdout == ferry(status=2).stderr == text


@pytest.mark.parametrize("command", [*COMMANDS, "show", "check", "convert", "diff", "completion"])
def test_help_wins_over_other_words_and_its_options_are_in_the_manual(command):
    text = ferry("help", command).stdout
    assert f"Usage: ferry {command} " in text
    assert ferry(command, "--nonsense", "--help").stdout == ferry(command, "-h").stdout == text
    assert max(map(len, text.splitlines())) <= 80
    assert set(re.findall(r"--[a-z-]+", text)) <= set(re.findall(r"--[a-z-]+", MANUAL.read_text()))


@pytest.mark.parametrize("command", COMMANDS)
def test_the_examples_in_the_help_run(command):
    examples = re.findall(r"^  ferry ([^|\n]*)", ferry("help", command).stdout, re.MULTILINE)
    assert examples
    for example in examples:
        assert ferry(*shlex.split(example.replace("checkpoints/*", "model"))).stdout


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("devcies model.ckpt", "Did you mean devices?"),
        ("model.ckpt", "The commands are devices, ls"),
        ("help eidt", "Did you mean edit?"),
        ("--verison", "Did you mean --version?"),
        ("ls", "needs FILE"),
        ("devices model.ckpt other.ckpt", "'other.ckpt' is one argument too many"),
        ("ls model.ckpt --jsno", "Did you mean --json?"),
        ("ls model.ckpt --js", "Did you mean --json?"),
        ("ls model.ckpt --json=yes", "takes no value"),
        ("ls model.ckpt --device", "needs a value"),
        ("ls model.ckpt --device gpu0", "Did you mean cuda:0?"),
        ("ls model.ckpt '\"open'", "quote"),
        ("edit model.ckpt --to cpu", "--in-place"),
        ("edit model.ckpt --in-place -o out.pt", "cannot be used together"),
        ("edit model.ckpt --to cpu --map cuda=cpu -o out.pt", "cannot be used together"),
        ("edit model.ckpt --to cpu --to cuda -o out.pt", "only once"),
        ("edit model.ckpt --to cdua:1 -o out.pt", "Did you mean cuda:1?"),
        ("edit model.ckpt --drop -o out.pt", "--drop needs a value"),
        ("edit model.ckpt --map cuda:3 -o out.pt", "cuda:3=cuda:0"),
        ("edit model.ckpt --map cuda:3=cpu --map cuda:3=cuda:0 -o out.pt", "mapped to both"),
        ("edit model.ckpt --place state_dict= -o out.pt", "each side"),
        ("edit model.ckpt -o -", "/dev/stdout"),
    ],
)
def test_wrong_usage_is_explained_and_changes_nothing(line, says):
    before = Path("model.ckpt").read_bytes()
    done = ferry(*shlex.split(line), status=2)
    assert done.stderr.startswith("ferry: ")
    assert says in done.stderr
    assert done.stdout == ""
    assert {file.name: file.read_bytes() for file in Path().iterdir()} == {"model.ckpt": before}


@pytest.mark.parametrize(
    "line", ["ls absent.pt", "devices absent.pt", "edit model.ckpt --drop absent --dry-run"]
)
def test_what_is_absent_is_bad_input_and_not_wrong_usage(line):
    assert "absent" in ferry(*line.split(), status=1).stderr


def test_options_may_repeat_come_first_and_use_equals_signs():
    ferry(
        "edit",
        "--map=cuda:3=cuda:1",
        "--drop=**/*.bias",
        "--drop",
        "**/best_image",
        "model.ckpt",
        "--output=o.pt",
    )
    assert load_tags("o.pt") == {"state_dict/encoder.weight": "cuda:1"}


def test_a_double_dash_ends_the_options():
    save({"--help": torch.zeros(1), "other": torch.zeros(1)}, "./--json")
    assert ferry("ls", "--", "--json", "--help").stdout.splitlines()[-1].startswith("1 tensor,")


def test_a_dry_run_reports_the_real_changes_and_size_and_writes_nothing():
    edits = ["model.ckpt", "--to", "cpu", "--drop", "state_dict/*_image", "-o", "out.pt"]
    *changes, last = ferry("edit", *edits, "--dry-run").stdout.splitlines()
    assert [file.name for file in Path().iterdir()] == ["model.ckpt"]
    assert "Moved 2 tensors (16 B) from cuda:3 to cpu." in changes
    assert "  state_dict/best_image" in changes
    assert ferry("edit", *edits).stdout.splitlines() == [
        *changes,
        "Wrote " + last.partition("would write ")[2],
    ]


@pytest.mark.parametrize("output", ["absent/out.pt", "."])
def test_a_dry_run_fails_where_the_real_run_would(output):
    real = ferry("edit", "model.ckpt", "-o", output, status=1).stderr
    dry = ferry("edit", "model.ckpt", "-o", output, "--dry-run", status=1).stderr
    assert dry.splitlines()[-1] == real.splitlines()[-1]


def test_the_report_stays_out_of_a_checkpoint_on_standard_output():
    done = ferry("edit", "model.ckpt", "--to", "cpu", "-o", "/dev/stdout", text=False)
    ferry("edit", "model.ckpt", "--to", "cpu", "-o", "out.pt")
    assert done.stdout == Path("out.pt").read_bytes()
    assert b"Moved 3 tensors" in done.stderr
    assert paths("out.pt") == paths("model.ckpt")
