"""Builds the CPU kernel. Everything else is in pyproject.toml."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("hf_quant_plugin/kernels/cpu/csrc")


def compile_in_parallel(compile_files: Callable[..., list[str]], sources: list[str], **options: object) -> list[str]:
    """setuptools compiles one file at a time, and each instruction set takes half a minute."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(lambda source: compile_files([source], **options)[0], sources))


class BuildKernel(build_ext):
    def run(self) -> None:
        super().run()
        # Python started in a clone imports the clone's package, not the installed one, so that needs the kernel too.
        if not self.inplace:
            self.inplace = True
            self.copy_extensions_to_source()
            self.inplace = False

    def build_extension(self, ext: Extension) -> None:
        if self.compiler.compiler_type == "msvc":
            ext.extra_compile_args = ["/O2", "/std:c11"]
        else:  # without contraction, every CPU rounds activations to the same integers
            ext.extra_compile_args = ["-O3", "-g0", "-ffp-contract=off"]
        if self.compiler.compiler_type == "mingw32":  # its gcc does not align the stack for AVX
            ext.extra_compile_args.append("-Wa,-muse-unaligned-vector-move")
        if self.compiler.compiler_type == "unix":
            self.compiler.compile = partial(compile_in_parallel, self.compiler.compile)
        super().build_extension(ext)


kernel = Extension(
    "hf_quant_plugin.kernels.cpu._cpu",
    sources=sorted(path.as_posix() for path in SOURCES.glob("*.c")),
    depends=sorted(path.as_posix() for path in SOURCES.glob("*.h")),
    libraries=[] if os.name == "nt" else ["m"],
    define_macros=[("Py_LIMITED_API", "0x030A0000")],
    py_limited_api=True,
    # With no compiler the package still installs and runs on plain torch. A release wheel must have it.
    optional=os.environ.get("CIBUILDWHEEL") != "1",
)

setup(ext_modules=[kernel], cmdclass={"build_ext": BuildKernel}, options={"bdist_wheel": {"py_limited_api": "cp310"}})
