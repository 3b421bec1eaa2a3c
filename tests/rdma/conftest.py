"""These tests need the guest of scripts/softroce, whose links they cut."""

import subprocess

import pytest

from harness import ip, mend


@pytest.fixture(autouse=True)
def whole_network():
    yield
    subprocess.run(["tc", "qdisc", "delete", "dev", "eth0", "root"], capture_output=True)
    for number in range(4):
        ip(f"link set cable{number} master switch")
        mend(number)
