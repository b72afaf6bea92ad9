"""The completion script, run by real bash."""

import re
import subprocess

import pytest

from support import ferry

ASK = """source <(ferry completion bash)
COMP_WORDS=(ferry "$@"); COMP_CWORD=$#
[[ $(complete -p ferry) =~ -o\\ default\\ -F\\ ([a-z_]+) ]] && ${BASH_REMATCH[1]}
echo "${COMPREPLY[*]}"
"""


def offers(*words):
    done = subprocess.run(["bash", "-c", ASK, "bash", *words], capture_output=True, text=True, check=True)
    assert done.stderr == ""
    return done.stdout.split()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("d", "devices diff"),
        ("help ver", "verify"),
        ("edit in.pt --r", "--reflink --rename --restore-frozen --root"),
        ("edit in.pt --cast b", "bfloat16"),
        ("edit in.pt --cast = b", "bfloat16"),  # bash splits --cast=b so.
        ("convert a b --format =", "torch safetensors"),
        ("ls --device c", "cpu cuda cuda:0"),
        ("completion ", "bash zsh fish"),
        ("ls mod", ""),  # Offering nothing leaves it to bash to offer files.
    ],
)
def test_offers(line, expected):
    assert sorted(offers(*line.split(" "))) == sorted(expected.split())


def test_every_option_in_the_help_is_offered():
    commands = [word for word in offers("") if word not in ("help", "--help", "--version")]
    assert len(commands) >= 7
    for command in commands:
        listed = re.findall(r"^ +(?:-\w, )?(--[a-z-]+)", ferry("help", command).stdout, re.MULTILINE)
        assert set(offers(command, "--")) == {*listed, "--help"}


def test_another_shell_is_wrong_usage():
    assert "bash, zsh or fish" in ferry("completion", "tcsh", status=2).stderr
