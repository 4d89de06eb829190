import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("architecture", ["sm_90", "gfx942"])
def test_kernel_compiles_with_wide_loads_and_no_spills(architecture):
    pytest.importorskip("triton")
    command = [sys.executable, Path(__file__).with_name("compile_triton.py"), architecture]
    report = json.loads(subprocess.check_output(command, env={**os.environ, "TRITON_INTERPRET": "0"}))
    assert report["fp16"]["wide_loads"] >= 4
    assert [name for name, build in report.items() if build["spills"]] == []
