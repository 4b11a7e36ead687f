"""The C code under other compilers, on other CPUs, and under sanitizers. In CI a missing tool is a failure."""

import os
import shutil
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from support.codebook_weights import FORMS, assert_codebook_product, codebook_problems, codebook_weight
from support.models import run_python
from support.oracle import assert_product, problems
from support.trellis_weights import assert_trellis_product, trellis_problems

from hf_quant_plugin.kernels import cpu
from hf_quant_plugin.kernels.cpu.codebooks import describe_codebooks
from hf_quant_plugin.kernels.cpu.search import search_trellis
from hf_quant_plugin.kernels.cpu.tiles import to_tiles
from hf_quant_plugin.tensor.codebooks.trellis import LEVELS

pytestmark = pytest.mark.toolchain

HERE = Path(__file__).parent
PACKAGE = HERE.parents[1] / "hf_quant_plugin"
SOURCES = PACKAGE / "kernels" / "cpu" / "csrc"
CORE = [path for path in sorted(SOURCES.glob("*.c")) if path.name != "module.c"]
STRICT = ["-std=c11", "-ffp-contract=off", "-Wall", "-Wextra", "-Werror", f"-I{SOURCES}"]
ARM = ["qemu-aarch64", "-cpu"]


def need(*tools):
    for tool in tools:
        if not (shutil.which(tool) or Path(tool).is_dir()):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{tool} is not installed")


def build(compiler, sources, output, link=()):
    objects = [output.parent / f"{source.stem}.o" for source in sources]
    commands = [[*compiler, *STRICT, "-c", source, "-o", obj] for source, obj in zip(sources, objects, strict=True)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(subprocess.check_call, commands))
    subprocess.check_call([*compiler, *objects, *link, "-lm", "-o", output])
    return output


@pytest.fixture(scope="module")
def cases():
    """Random problems, and a decoding step for each codebook at the sizes that files have."""
    found = []
    for strategy in (problems(), codebook_problems(), trellis_problems()):
        settings(max_examples=200)(given(strategy)(lambda problem: found.append(problem)))()
    return found + [(torch.randn(1, 512), codebook_weight(name, 9, 512, supers=2), None, True) for name in FORMS]


def search_problem(weight):
    """Returns some values, and their importance."""
    return weight.input_scale * 25, weight.extra["column_scale"]


def codebook_buffers(weight, tiled):
    """Returns what harness.c reads of a codebook."""
    if weight.codebook == "uniform":
        return [None, None]
    if weight.codebook == "trellis":
        levels = torch.tensor(LEVELS[weight.bits], dtype=torch.int8)
        return [None, levels, tiled.extra["column_scale"], *search_problem(weight)]
    *traits, levels, scale_levels = dict(describe_codebooks())[weight.codebook]
    supers = weight.extra["super_scale"].shape[1] if "super_scale" in weight.extra else 1
    extra = map(tiled.extra.get, ("group_offset", "super_scale", "super_offset", "scale_shift"))
    return [torch.tensor([*traits, supers]), levels, scale_levels, *extra, None]


def check_harness(command, isa, cases, folder):
    with open(folder / "in", "wb") as file:
        for x, weight, bias, int8 in cases:
            w, dtypes = to_tiles(weight), cpu.DTYPE_CODES
            shape = (w.out_features, w.in_features, w.bits, w.group_size)
            sizes = torch.tensor([*shape, dtypes.get(weight.scale.dtype, 0), len(x), dtypes[x.dtype], int8])
            tensors = (sizes, weight.qweight, w.scale, w.zero_point, w.input_scale, x, bias)
            for tensor in (*tensors, *codebook_buffers(weight, w)):
                data = b"" if tensor is None else tensor.flatten().view(torch.uint8).numpy().tobytes()
                file.write(len(data).to_bytes(8, "little") + data)
    assert subprocess.check_output([*command, folder / "in", folder / "out"], text=True).strip() == isa
    with open(folder / "out", "rb") as file:
        for x, weight, bias, int8 in cases:
            y = torch.frombuffer(bytearray(file.read(len(x) * weight.out_features * x.element_size())), dtype=x.dtype)
            checks = {"uniform": assert_product, "trellis": assert_trellis_product}
            checks.get(weight.codebook, assert_codebook_product)(y.view(len(x), -1), x, weight, bias, int8)
            last_row = torch.frombuffer(bytearray(file.read(4 * weight.in_features)), dtype=torch.float32)
            if weight.codebook == "trellis":
                torch.testing.assert_close(last_row, weight.dequantize()[-1])
                codes, _ = search_trellis(*search_problem(weight), weight.bits)
                assert list(file.read(weight.in_features)) == codes.tolist()
            else:
                assert torch.equal(last_row, weight.dequantize()[-1])


@pytest.mark.parametrize(
    "compiler", [["aarch64-linux-gnu-gcc"], ["clang", "--target=aarch64-linux-gnu"]], ids=["gcc", "clang"]
)
def test_arm_picks_each_instruction_set_only_where_it_runs(compiler, cases, tmp_path):
    need(compiler[0], "aarch64-linux-gnu-gcc", "qemu-aarch64")
    program = build([*compiler, "-O2"], [*CORE, HERE / "harness.c"], tmp_path / "harness", ["-static"])
    check_harness([*ARM, "max", program], "i8mm", cases, tmp_path)
    check_harness([*ARM, "cortex-a76", program], "neon", cases, tmp_path)
    check_harness([*ARM, "cortex-a53", program], "portable", cases[::7], tmp_path)


@pytest.mark.skipif("avx2" not in cpu.ISAS, reason="needs an x86 CPU with AVX2")
def test_clang_on_x86_picks_each_instruction_set_only_where_it_runs(cases, tmp_path):
    need("clang", "qemu-x86_64")
    program = build(["clang", "-O2"], [*CORE, HERE / "harness.c"], tmp_path / "harness")
    check_harness([program], cpu.ISAS[0], cases, tmp_path)
    check_harness(["qemu-x86_64", "-cpu", "Haswell", program], "avx2", cases[::3], tmp_path)
    check_harness(["qemu-x86_64", "-cpu", "Nehalem", program], "portable", cases[::7], tmp_path)


def test_it_builds_for_windows(tmp_path):
    need("x86_64-w64-mingw32-gcc")
    program = build(
        ["x86_64-w64-mingw32-gcc", "-O1", "-Wa,-muse-unaligned-vector-move"],
        [*CORE, HERE / "harness.c"],
        tmp_path / "harness.exe",
    )
    assert program.read_bytes().startswith(b"MZ")


def build_package(folder, compiler, sources):
    """Copies the package into `folder`, with an extension that is built from `sources`."""
    copy = shutil.copytree(PACKAGE, folder / PACKAGE.name, ignore=shutil.ignore_patterns("*.so"))
    compiler = [*compiler, "-fPIC", "-isystem", sysconfig.get_path("include"), "-DHQ_NO_UNROLL"]
    build(compiler, sources, copy / "kernels" / "cpu" / "_cpu.abi3.so", ["-shared"])


def run_kernel_tests(folder, first="", **variables):
    """Runs some code, and then the kernel's tests, on the package in `folder`. Returns all that they printed."""
    paths = os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])
    script = (
        f"import sys, pytest; from hf_quant_plugin.kernels import cpu; print(cpu._C.__file__); {first}"
        "sys.exit(pytest.main([*sys.argv[1:], '-qs', '-k', 'numpy or tiles or refuses or share or fused']))"
    )
    tests = [HERE / name for name in ("test_cpu.py", "test_fused.py", "test_codebooks.py", "test_trellis.py")]
    output = run_python("-c", script, *tests, env={**os.environ, **variables, "PYTHONPATH": paths}, cwd=folder)
    assert str(folder) in output
    return output


@pytest.mark.skipif("avx2" not in cpu.ISAS, reason="needs an x86 CPU with AVX2")
def test_vnni_and_avx512_pass_through_simde_and_a_faulty_instruction_set_is_left_out(tmp_path):
    need("clang", "/usr/include/simde")
    wrapped = []
    for name in ("avx512.c", "avx512_vnni.c", "avx_vnni.c"):
        wrapped.append(tmp_path / f"simde_{name}")
        wrapped[-1].write_text(f'#include "{HERE / "simde_intrinsics.h"}"\n#include "{name}"\n')
    others = [path for path in SOURCES.glob("*.c") if not path.name.startswith(("avx", "detect"))]
    compiler = ["clang", "-O1", "-mavx2", "-mfma", "-mf16c", "-Wno-psabi"]
    build_package(tmp_path, compiler, [*wrapped, *others, HERE / "simulated_cpu.c"])
    first = "print(cpu.ISAS); from hf_quant_plugin.kernels.cpu.backend import BACKEND; BACKEND.unavailable(); "
    output = run_kernel_tests(tmp_path, first)
    assert "('avx512-vnni', 'avx-vnni', 'portable')" in output
    assert "the faulty kernel gives wrong results on this machine" in output


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="preloads the Linux sanitizer runtime")
def test_the_extension_is_clean_under_sanitizers(tmp_path):
    need("gcc")
    compiler = ["gcc", "-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    build_package(tmp_path, compiler, sorted(SOURCES.glob("*.c")))
    runtimes = [
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    run_kernel_tests(tmp_path, LD_PRELOAD=" ".join(runtimes), ASAN_OPTIONS="detect_leaks=0")
