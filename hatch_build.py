"""Adds the hot core in C to an install. Where it cannot be compiled, the install goes on."""

import runpy
import subprocess
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

FOLDER = "distlog/recording/hot"


class CompileHook(BuildHookInterface):
    def initialize(self, version, build_data):
        self._scratch = tempfile.TemporaryDirectory()
        build = runpy.run_path(str(Path(self.root, FOLDER, "build.py")))["build"]
        is_editable = version == "editable"
        try:
            built = build(Path(self.root, FOLDER) if is_editable else Path(self._scratch.name))
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"distlog will use its hot core in Python: {error}")
            return
        if not is_editable:
            build_data["force_include"][str(built)] = f"{FOLDER}/{built.name}"
            build_data.update(pure_python=False, infer_tag=True)

    def finalize(self, version, build_data, artifact_path):
        self._scratch.cleanup()
