"""Compiles the optional C module. Where that fails, the wheel is pure Python and works the same."""

import shlex
import subprocess
import sysconfig
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCE = "moonlink/_speedups/compiled.c"
MODULE = "moonlink/_speedups/compiled.abi3.so"


class CompileSpeedups(BuildHookInterface):
    def initialize(self, version, build_data):
        self._scratch = tempfile.TemporaryDirectory()
        is_editable = version == "editable"
        module = Path(self.root, MODULE) if is_editable else Path(self._scratch.name, "module")
        module.unlink(missing_ok=True)  # One from older source must not outlive a failure.
        try:
            compile_module(Path(self.root, SOURCE), module)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"moonlink will run without its C module: {error}")
            return
        if not is_editable:
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data["force_include"][str(module)] = MODULE
            build_data.update(pure_python=False, tag=f"cp311-abi3-{platform}")

    def finalize(self, version, build_data, artifact_path):
        self._scratch.cleanup()


def compile_module(source, module):
    linker = sysconfig.get_config_var("LDSHARED")
    if not linker or sysconfig.get_config_var("Py_GIL_DISABLED"):
        raise OSError("it is not made for this build of Python")
    flags = ["-O2", "-fPIC", f"-I{sysconfig.get_path('include')}"]
    subprocess.run([*shlex.split(linker), *flags, source, "-o", module], check=True)
