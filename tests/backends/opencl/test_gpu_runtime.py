"""What a GPU's driver is asked, and what is made of its answers. Its faults are injected."""

from contextlib import closing

import numpy as np
import pyopencl as cl
import pytest

from duolane.backends.base import load_now
from duolane.backends.opencl.runtime.driver import Driver
from duolane.models.errors import BadInput, DeviceFull, DeviceLost
from tests.backends.engine import assert_agree, reference
from tests.backends.graphs import Net

STATUS = cl.status_code
ILLEGAL_ADDRESS = -9999  # NVIDIA's own


@pytest.fixture(scope="module")
def gpu(engine):
    return engine.posing_as("gpu")


@pytest.fixture(scope="module")
def net():
    net = Net()
    rows = net.add("Gather", net.weights(10, 17), net.feed(np.array([9, -10, 0]), "ids"))
    net.add("Add", rows, net.input(3, 17))
    net.add("Neg", net.input(5))
    return net


@pytest.fixture(scope="module")
def folder(gpu, net):
    return gpu.build(net)


def fail(monkeypatch, code, *functions):
    def failing(*given, **named):
        raise cl.RuntimeError(cl._cl._ErrorRecord(routine="injected", code=code, msg=""))

    for function in functions:
        monkeypatch.setattr(cl, function, failing)


def test_a_run_is_one_copy_each_way_and_one_wait(gpu, net, folder, calls):
    with closing(load_now(gpu.backend, folder)) as runner:
        calls.clear()
        first = runner.run(net.feeds)
        launches = ["launch"] * len(runner.plan.launches)
        assert [name for name, _ in calls] == ["copy", *launches, "copy", "wait"]
        runner.run({name: np.zeros_like(x) for name, x in net.feeds.items()})
    assert_agree(first, reference(net))  # they are the caller's, and not the pinned memory


def test_a_bad_index_never_reaches_the_device(gpu, net, folder, calls):
    with closing(load_now(gpu.backend, folder)) as runner:
        calls.clear()
        with pytest.raises(BadInput, match=r"the index 10 in 'ids'"):
            runner.run(net.feeds | {"ids": np.array([0, 10, 0])})
        assert not calls


@pytest.mark.parametrize("code", [STATUS.MEM_OBJECT_ALLOCATION_FAILURE, STATUS.OUT_OF_RESOURCES])
def test_a_full_device_fails_that_run_only(gpu, net, folder, monkeypatch, code):
    with closing(load_now(gpu.backend, folder)) as runner:
        with monkeypatch.context() as patch, pytest.raises(DeviceFull, match="out of memory"):
            fail(patch, code, "enqueue_nd_range_kernel")
            runner.run(net.feeds)
        assert_agree(runner.run(net.feeds), reference(net))


def test_a_device_with_no_byte_left_is_full_and_not_lost(gpu, folder, monkeypatch):
    fail(monkeypatch, STATUS.MEM_OBJECT_ALLOCATION_FAILURE, "enqueue_fill_buffer")
    with pytest.raises(DeviceFull):
        load_now(gpu.backend, folder)


@pytest.mark.parametrize(
    "code", [STATUS.OUT_OF_RESOURCES, STATUS.INVALID_COMMAND_QUEUE, ILLEGAL_ADDRESS]
)
def test_a_device_that_does_nothing_any_more_is_lost(gpu, net, folder, monkeypatch, code):
    with closing(load_now(gpu.backend, folder)) as runner:
        fail(monkeypatch, code, "enqueue_copy")
        with pytest.raises(DeviceLost):
            runner.run(net.feeds)
        with pytest.raises(DeviceLost):
            load_now(gpu.backend, folder)


def limit_kernels(monkeypatch, stem, items):
    asked = Driver.group_limits

    def limited(driver, source):
        return {
            n: items if n.startswith(stem) else most for n, most in asked(driver, source).items()
        }

    monkeypatch.setattr(Driver, "group_limits", limited)


@pytest.mark.slow
def test_a_kernel_that_allows_fewer_items_gets_a_smaller_block(gpu, monkeypatch):
    limit_kernels(monkeypatch, ("matmul", "merged"), 48)
    net = Net()
    net.add("ArgMax", net.add("MatMul", net.input(9, 19), net.weights(19, 5)))
    with closing(load_now(gpu.backend, gpu.check(net))) as runner:
        assert [launch.group for launch in runner.plan.launches] == [(32,), (256,)]


def test_only_the_kernel_with_a_lower_limit_gets_smaller_groups(gpu, monkeypatch):
    limit_kernels(monkeypatch, "softmax", 24)
    net = Net()
    net.add("ArgMax", net.add("Softmax", net.input(2, 300)))
    with closing(load_now(gpu.backend, gpu.check(net))) as runner:
        assert [launch.group for launch in runner.plan.launches] == [(16,), (256,)]


def test_only_a_gpu_is_asked_to_divide_exactly(engine, tmp_path, monkeypatch):
    device, asked = engine.backend.driver.device, []
    if not device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
        pytest.skip("This driver cannot.")
    build = cl.Program.build
    monkeypatch.setattr(cl.Program, "build", lambda *given: asked.append(given[1]) or build(*given))
    for as_gpu in (False, True):
        Driver(device, tmp_path, as_gpu).compile("__kernel void nothing() {}")
    assert ["-cl-fp32-correctly-rounded-divide-sqrt" in each for each in asked] == [False, True]
