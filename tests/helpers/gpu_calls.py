"""Calls that are valid on a GPU host. A checked script imports a copy of this file."""

import concurrent.futures
import copy
import ctypes
import io
import os
import pickle
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import DataLoader


def query_devices():
    assert torch.cuda.is_available()
    assert torch.cuda.device_count() == torch.accelerator.device_count() == 1
    assert torch.backends.mps.is_available()
    assert torch.accelerator.current_accelerator().type == "cuda"
    torch.cuda.init()
    torch.cuda.set_device(0)
    torch.cuda.set_device(torch.device("cuda:1"))
    torch.accelerator.set_device_index(0)
    assert torch.cuda.current_device() == torch.accelerator.current_device_index() == 0
    assert torch.cuda.get_device_name(0) == torch.cuda.get_device_properties("cuda").name
    assert torch.cuda.get_device_capability() >= (7, 0)
    assert torch.cuda.is_bf16_supported()
    assert torch.device(0) == torch.device("cuda:0")


def query_memory():
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_per_process_memory_fraction(0.5)
    torch.mps.empty_cache()
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    assert 0 < free_bytes <= total_bytes == torch.cuda.get_device_properties(0).total_memory
    assert torch.cuda.memory_allocated(0) == torch.cuda.memory.max_memory_reserved("cuda") == 0
    assert torch.cuda.memory_stats()["allocated_bytes.all.peak"] == 0
    assert torch.mps.current_allocated_memory() == torch.cuda.utilization() == 0
    assert isinstance(torch.cuda.memory_summary(abbreviated=True), str)


def use_streams():
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    stream = torch.cuda.Stream(device=0)
    start.record()
    with torch.cuda.device(0), torch.cuda.stream(stream), torch.cuda.nvtx.range("copy"):
        tensor = torch.ones(2).pin_memory().cuda(non_blocking=True)
    torch.cuda.current_stream().wait_stream(stream)
    tensor.record_stream(torch.cuda.current_stream())
    end.record()
    for backend in (torch.cuda, torch.accelerator, torch.mps):
        backend.synchronize()
    torch.Event("cuda").record(torch.Stream(device="cuda"))
    torch.mps.Event().synchronize()
    assert start.elapsed_time(end) > 0


def use_generators():
    generator = torch.Generator(device="cuda").manual_seed(1)
    assert isinstance(generator, torch.Generator)
    duplicate = copy.deepcopy(generator)
    original_sample, duplicate_sample = (
        torch.rand(3, device="cuda", generator=g) for g in (generator, duplicate)
    )
    assert torch.equal(original_sample, duplicate_sample)
    torch.cuda.manual_seed_all(0)
    states = torch.cuda.get_rng_state_all()
    expected = torch.rand(3, device="cuda")
    torch.cuda.set_rng_state_all(states)
    with torch.random.fork_rng(devices=[0]):
        assert torch.equal(torch.rand(3, device="cuda"), expected)
    torch.cuda.set_rng_state(torch.zeros(16, dtype=torch.uint8))  # The size on a real GPU.


def create_tensors():
    ones = torch.ones(2)
    tensors = [
        ones.to(0),
        ones.to(device=0),
        ones.to("cuda:1", torch.float32, non_blocking=True),
        ones.to(torch.device("mps")),
        ones.cuda(0).to(ones.cuda().get_device()),
        ones.type(torch.cuda.FloatTensor),
        ones.long().type("torch.cuda.FloatTensor"),
        ones.new_ones(2, device="cuda"),
        ones.to_sparse().cuda().to_dense(),
        torch.cuda.FloatTensor([1, 1], device=0),
        torch.cuda.LongTensor(2).fill_(1).float(),
        torch.ones(2, device=0),
        torch.ones(2, pin_memory=True),
        torch.ones_like(ones, device=torch.device("cuda", torch.cuda.current_device())),
        next(iter(DataLoader(ones, batch_size=2, pin_memory=True))),
    ]
    with torch.device("cuda"):
        tensors.append(torch.ones(2))
    torch.set_default_device("cuda")
    tensors.append(torch.ones(2))
    assert tensors[-1].cpu().data_ptr() != tensors[-1].data_ptr()
    torch.set_default_device(None)
    torch.set_default_tensor_type("torch.cuda.FloatTensor")
    tensors.append(torch.ones(2))
    assert tensors[-1].cpu().data_ptr() != tensors[-1].data_ptr()
    assert isinstance(tensors[-1], torch.cuda.FloatTensor)
    torch.set_default_tensor_type(torch.FloatTensor)
    assert [tensor.tolist() for tensor in tensors] == [[1, 1]] * len(tensors)
    assert tensors[0].is_cuda
    assert tensors[0].device.type == "cuda"


def transfer_tensors():
    """Assert that a tensor transfer copies the data if and only if the device changes."""
    array = np.zeros(2)
    torch.as_tensor(array, device="cuda").add_(1)
    tensor = torch.from_numpy(array).cuda().add_(1)
    snapshots = tensor.detach().cpu(), tensor.to("cpu")
    tensor.cuda().add_(1)
    tensor.to(tensor.device).add_(1)
    assert (array.sum(), tensor.tolist()) == (0, [3, 3])
    assert [snapshot.tolist() for snapshot in snapshots] == [[1, 1], [1, 1]]


def run_modules():
    inputs = torch.ones(2, 3, device="cuda")
    for module in (nn.Linear(3, 1, device=0), nn.Linear(3, 1).to(0), nn.LazyLinear(1).cuda()):
        expected = module(inputs)
        wrapper = nn.DataParallel(module, device_ids=[0, 1])
        assert torch.equal(wrapper(inputs.to(wrapper.device_ids[0])), expected)
        weight = copy.deepcopy(module).weight
        assert weight.cuda() is weight
        assert torch.equal(nn.parallel.data_parallel(module, inputs, [0]), expected)


def resume_capturable_optimizer():
    optimizer = torch.optim.Adam(nn.Linear(3, 1).cuda().parameters())
    state = optimizer.state_dict()
    state["param_groups"][0]["capturable"] = True
    optimizer.load_state_dict(state)
    assert not optimizer.param_groups[0]["capturable"]


def select_visible_devices():
    os.environ["CUDA_VISIBLE_DEVICES"] = "1"
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    assert (os.environ["CUDA_VISIBLE_DEVICES"], getenv(b"CUDA_VISIBLE_DEVICES")) == ("1", b"")


def load_checkpoints():
    state = {"weight": torch.arange(3.0)}
    locations = [
        None,
        "cuda",
        "cuda:1",
        "mps",
        torch.device("cuda"),
        {"cuda:0": "cuda:1", "cpu": "cuda:0"},
        lambda storage, _: storage.cuda(0),
    ]
    for tag in ("cpu", "cuda:0", "mps:0"):
        for is_zip in (True, False):
            with mock.patch("torch.serialization.location_tag", return_value=tag):
                torch.save(obj=state, f="state.pt", _use_new_zipfile_serialization=is_zip)
            assert tag.encode() in Path("state.pt").read_bytes()
            for location in locations:
                assert torch.load("state.pt", location)["weight"].tolist() == [0, 1, 2]
    safetensors.torch.save_file(state, "state.safetensors")
    for device in ("cuda", "cuda:0", 0):
        loaded = safetensors.torch.load_file("state.safetensors", device=device)
        assert loaded["weight"].tolist() == [0, 1, 2]
    with safetensors.safe_open("pretrained.safetensors", framework="pt", device=0) as file:
        assert file.get_tensor("weight").tolist() == [1, 1]
    archive = io.BytesIO()
    torch.jit.save(torch.jit.script(nn.Linear(3, 1)), archive)
    archive.seek(0)
    assert torch.jit.load(archive, map_location="cuda").weight.shape == (1, 3)


def use_threads():
    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        assert executor.submit(lambda: torch.ones(1, device="cuda").cuda().item()).result() == 1
    results = []
    thread = threading.Timer(0, lambda: results.append(torch.ones(1).to(0).item()))
    thread.start()
    thread.join()
    assert results == [1]


def inspect_patched_attributes():
    for value in (torch.save, torch.compile, torch.cuda.synchronize, torch.Generator):
        assert pickle.loads(pickle.dumps(value)) is value
    assert callable(torch.backends.mps.is_available.__wrapped__)
    torch.backends.mps.is_available.cache_clear()
    assert not torch.cuda.is_initialized()


def make_all_calls():
    select_visible_devices()
    query_devices()
    query_memory()
    use_streams()
    use_generators()
    create_tensors()
    transfer_tensors()
    run_modules()
    resume_capturable_optimizer()
    load_checkpoints()
    use_threads()
    inspect_patched_attributes()
