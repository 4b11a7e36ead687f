import socket
from dataclasses import replace

import pytest
import torch
from support import torch_products
from support.commands import as_json, run

from hf_quant_plugin.cli import doctor
from hf_quant_plugin.cli.doctor import cases, engines
from hf_quant_plugin.kernels import backends, cpu


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(cases, "SIZE", 256)
    monkeypatch.setattr(cases, "_TIMED_SECONDS", 0)
    monkeypatch.setattr(doctor, "_SECONDS", 600)
    monkeypatch.setattr(socket.socket, "connect", None)
    cases._weight.cache_clear()
    yield
    cases._weight.cache_clear()


def test_every_kernel_of_this_machine_is_checked_and_timed():
    report = as_json("doctor")
    on_cpu = [each for each in report["results"] if each["device"] == "cpu"]
    assert {each["backend"] for each in on_cpu} == {f"cpu-{name}" for name in cpu.ISAS} and cpu.isa == 0
    assert {each["case"] for each in on_cpu} == {case.title for case in cases.CASES}
    assert all(each["status"] == "ok" and not each["notes"] for each in on_cpu)
    assert all(each["ms"] > 0 and each["dense_ms"] > 0 for each in on_cpu if each["case"] != "a small model")
    assert report["machine"]["torch"].startswith(torch.__version__[:4]) and "threads" in report["machine"]["cpu"]


@pytest.mark.skipif(torch.accelerator.is_available(), reason="the stand-ins replace torch's own products")
@pytest.mark.parametrize(("device", "dtype"), [("mps", torch.float16), ("cuda", torch.bfloat16)])
def test_each_fallback_is_given_its_reason(monkeypatch, device, dtype):
    torch_products.install(monkeypatch, device)
    monkeypatch.setattr(engines, "_usual_dtype", lambda _: dtype)
    lines = [" ".join(line.split()) for line in run("doctor").stdout.splitlines()]
    assert any(line.startswith("cpu torch-int4 4 bits, 1 token ok ") for line in lines)
    assert any(line.startswith("cpu torch 3 bits, 1 token ok* ") for line in lines)
    assert any("only for 4 and 8 evenly spaced bits" in line and "3 bits, 1 token; nf4" in line for line in lines)


def test_a_wrong_kernel_and_one_that_raises_fail_the_command(monkeypatch):
    def swapping_outputs(*arguments):
        return stock.linear(*arguments).roll(8, -1)

    stock = backends.BACKENDS[0]
    broken = replace(stock, linear=swapping_outputs, input_grad=lambda *_: 1 / 0)
    monkeypatch.setattr(backends, "BACKENDS", (broken, *backends.BACKENDS[1:]))
    results = {each["case"]: each for each in as_json("doctor", status=1)["results"] if each["device"] == "cpu"}
    assert [results[f"4 bits, {case}"]["status"] for case in ("1 token", "gradient", "embedding")] == [
        "WRONG",
        "FAILED",
        "ok",
    ]
    assert results["4 bits, gradient"]["notes"] == ["ZeroDivisionError: division by zero"]


def test_without_the_c_kernel_plain_torch_is_checked_and_the_reason_given(monkeypatch):
    monkeypatch.setattr(cpu, "ISAS", ())
    monkeypatch.setattr(cpu, "_C", None)
    text = run("doctor").stdout
    assert "cpu: the C kernel did not load" in text and "No result is wrong." in text


def test_cases_past_the_time_are_listed(monkeypatch):
    monkeypatch.setattr(doctor, "_SECONDS", 0)
    text = run("doctor").stdout
    assert "There was no time for" in text and "not run" in text
