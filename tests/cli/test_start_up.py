"""The program's own process: what it imports, and how it ends."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


def program(*arguments, python=()):
    command = [sys.executable, *python, "-m", "pairspace", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def test_help_imports_no_torch():
    result = program("train", "--help", python=["-X", "importtime"])
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0 and "click" in imported and "torch" not in imported


def test_a_failure_keeps_its_status():
    assert program("check").returncode == 2
