"""The README's example."""

import subprocess
import sys
from pathlib import Path


def test_the_python_example_runs():
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    example = readme.split("```python\n")[1].split("```")[0]
    printed = subprocess.check_output([sys.executable, "-c", example], text=True)
    assert "b'request 7'" in printed
    assert '"kv_cache" 128 MiB' in printed
