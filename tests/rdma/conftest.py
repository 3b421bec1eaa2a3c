"""These tests need the guest of scripts/softroce, whose links they cut."""

import pytest

from harness import ip, mend


@pytest.fixture(autouse=True)
def whole_network():
    yield
    for number in range(4):
        ip(f"link set cable{number} master switch")
        mend(number)
