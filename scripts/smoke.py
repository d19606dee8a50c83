"""Check an installed logitkit:  python scripts/smoke.py START_OF_THE_EXPECTED_CODE_PATH"""

import importlib.metadata
import importlib.resources
import sys
import sysconfig

import numpy as np

import logitkit as lk

assert importlib.resources.files(lk).joinpath("py.typed").is_file()
package = importlib.metadata.distribution("logitkit")
names = {file.name for file in package.files}
assert "THIRD-PARTY-LICENSES" in names
assert ("-abi3-" in package.read_text("WHEEL")) == ("_native.abi3.so" in names), names
assert lk.code_path(np.ones(2)).startswith(sys.argv[1]), lk.code_path(np.ones(2))
assert abs(lk.softmax([2.0, 1.0, 0.1])[0] - 0.65900114) < 1e-8
assert lk.sample([0.0, 50.0, 0.0], seed=0) == 1
if sysconfig.get_config_var("Py_GIL_DISABLED"):
    assert not sys._is_gil_enabled(), "the import turned the GIL back on"
