"""Builds each folder of native/ into a plain shared library: no Python API, no CUDA toolkit."""

import os
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.modified import newer_group


class BuildLibraries(build_ext):
    def run(self) -> None:
        self.parallel = True
        if self.editable_mode:
            # All environments of one clone share the libraries in its source tree.
            self.extensions = [it for it in self.extensions if self._is_out_of_date(it)]
        super().run()

    def _is_out_of_date(self, library: Extension) -> bool:
        folder = os.path.dirname(library.sources[0])  # its time changes when a source is deleted
        sources = [*library.sources, *library.depends, folder, "setup.py"]
        return newer_group(sources, self.get_ext_fullpath(library.name))

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[
        Extension(
            f"ray_ckpt.native.libray_ckpt_{folder.name}",
            sources=sorted(map(str, folder.glob("*.c"))),
            depends=sorted(map(str, Path("native").rglob("*.h"))),
            include_dirs=["native"],
            libraries=["dl", "pthread"],
            extra_compile_args=["-O3", "-g0", "-std=gnu11", "-Wextra", "-fvisibility=hidden"],
        )
        for folder in sorted(Path("native").iterdir())
        if any(folder.glob("*.c"))
    ],
    cmdclass={"build_ext": BuildLibraries, "bdist_wheel": AnyPythonWheel},
)
