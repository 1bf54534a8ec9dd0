"""Builds the operator library against the installed PyTorch. See docs/installing.md."""

import logging
import os
import sys
from pathlib import Path

from setuptools import setup

sys.path.insert(0, str(Path("tools").absolute()))
# On import PyTorch warns that there is no GPU, which the build says better.
logging.disable(logging.WARNING)
try:
    from building import command, machine
except ModuleNotFoundError as error:
    sys.exit(f"torch_gradops: {error}. A build without pip's isolation needs PyTorch installed")
logging.disable(logging.NOTSET)

machine.check_platform()
architectures = machine.cuda_architectures(Path("torch_gradops", "_build.json"))
options = {"bdist_wheel": {"py_limited_api": "cp310"}}
if os.environ.get("GRADOPS_TAG_VERSION") == "1":
    options["egg_info"] = {"tag_build": machine.version_tag(bool(architectures))}
setup(
    install_requires=[machine.torch_requirement(bool(architectures))],
    ext_modules=[command.library(architectures)],
    cmdclass={"build_ext": command.BuildLibrary},
    options=options,
)
