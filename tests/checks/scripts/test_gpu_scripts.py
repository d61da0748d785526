"""Scripts that were written for a GPU run under the check, on the CPU."""

import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import parity
from tests.helpers import gpu_calls
from tests.helpers.scripts import check_scripts, get_finding_ids
from torch_side._checks.script.gpu.guards import find_gpu_guards

pytestmark = [pytest.mark.smoke, pytest.mark.third_party_warnings]

CREATE_OPTIMIZER = "optimizer = torch.optim.SGD(model.parameters(), lr=0.1)"
COPY_WEIGHTS = "kept = copy.deepcopy(model.state_dict())"
COPY_TO_CPU = "kept = {name: value.detach().cpu() for name, value in model.state_dict().items()}"
CUSTOM_FUNCTION = """
class Identity(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x * torch.ones(1, device="cuda"))
    backward = staticmethod(lambda context, gradient: gradient * torch.ones(1).cuda())

class Network(nn.Sequential):
    def forward(self, x):
        assert x.is_cuda
        return Identity.apply(super().forward(x)) + torch.zeros(1, device=0)

model = Network("""


def test_gpu_calls_before_during_and_after_training_pass():
    """Not preloaded, so that torch's lazily imported modules see the patched attributes."""
    shutil.copy(gpu_calls.__file__, "gpu_calls.py")
    safetensors.torch.save_file({"weight": torch.ones(2)}, "pretrained.safetensors")
    edits = {
        "def loader": "import gpu_calls\ngpu_calls.make_all_calls()\ndef loader",
        "model = nn.Sequential(": CUSTOM_FUNCTION,
        "shuffle=True": "shuffle=True, pin_memory=True, generator=torch.Generator('cuda')",
        CREATE_OPTIMIZER: "model.cuda()\nassert next(model.parameters()).is_cuda\n"
        "optimizer = torch.optim.SGD(model.parameters(), lr=0.1, fused=True)",
        "        loss = criterion(model(x), y)": "        with torch.autocast('cuda'):\n"
        "            loss = criterion(model(x.to(0)), y.cuda(non_blocking=True))",
        "optimizer.step()": "optimizer.step(); torch.cuda.synchronize()",
        COPY_WEIGHTS: COPY_TO_CPU,
        "model.load_state_dict(kept)": "torch.save(kept, 'best.pt')\n"
        "model.load_state_dict(torch.load('best.pt', map_location='cuda'))\n"
        "assert not torch.cuda.is_initialized()",
    }
    report = check_scripts(torch=edits)
    assert report.verdict == "same", str(report)
    assert [note.split(",")[0] for note in report.notes] == ["Mixed precision was switched off"]


def test_data_parallel_with_transfers_between_epochs_passes(preloaded):
    keras_edits = {
        'Dense(8, "tanh"),': 'Dense(8, "tanh"), keras.layers.BatchNormalization(),',
        "": "model.save('final.keras')",
    }
    torch_edits = {
        "nn.Tanh(),": "nn.Tanh(), torch_side.BatchNormalization(8),",
        CREATE_OPTIMIZER: f"model = nn.DataParallel(model, [0, 1]).cuda()\n{CREATE_OPTIMIZER}",
        COPY_WEIGHTS: "kept = model.cpu().state_dict(); model.cuda()",
        "": "torch.save(model.module.state_dict(), 'final.pt')",
    }
    check_scripts(keras_edits, torch_edits).assert_passed()


def test_script_with_a_cpu_fallback_uses_the_cpu(preloaded):
    edits = {
        CREATE_OPTIMIZER: "device = 'cuda' if torch.cuda.is_available() else 'cpu'\n"
        "if torch.cuda.device_count() or torch.backends.mps.is_available():\n"
        "    import missing_gpu_library\n"
        f"model.to(device)\n{CREATE_OPTIMIZER}",
        COPY_WEIGHTS: COPY_TO_CPU,
    }
    assert get_finding_ids(check_scripts(torch=edits)) == ["stopping/weights-by-reference"]


def test_findings_in_a_gpu_script_keep_their_source_lines(preloaded):
    initializer = "nn.init.normal_(model[0].weight, std=5)"
    edits = {
        "nn.Sequential(nn.Linear(4, 8), ": "nn.Sequential(\n    nn.Linear(4, 8),\n    ",
        CREATE_OPTIMIZER: f"{initializer}\nmodel.to('cuda')\n"
        "optimizer = torch.optim.Adam(model.parameters(), lr=0.1, capturable=True)",
        COPY_WEIGHTS: "kept = model.state_dict()",
    }
    report = check_scripts({"SGD(0.1)": "Adam(0.1)"}, edits)
    assert get_finding_ids(report) == [
        "initialization/initializer",
        "update/epsilon-placement",
        "stopping/weights-by-reference",
    ]
    assert initializer in str(report)


def test_call_that_requires_a_physical_gpu_raises_input_error(preloaded):
    with pytest.raises(parity.InputError, match=r"CUDAGraph\(\).*needs a real GPU"):
        check_scripts(torch={CREATE_OPTIMIZER: "torch.cuda.CUDAGraph()"})


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("assert torch.cuda.is_available(), 'no GPU'", True),
        ("assert torch.cuda.device_count() >= 1", True),
        ("scaler = torch.amp.GradScaler(enabled=torch.cuda.is_available())", True),
        ("if not torch.backends.mps.is_available(): sys.exit(1)", True),
        ("if args.gpu and not torch.cuda.is_available(): parser.error('no GPU')", True),
        ("if cuda.is_available(): device = 0\nelse: raise OSError", True),
        ("if cuda.is_available(): device = 0\nelif mps.is_available(): pass\nelse: exit()", True),
        ("has_gpu = torch.cuda.is_available()\nif not has_gpu: raise OSError", True),
        ("device = get_device()\nassert device.type == 'cuda'", True),
        ("def main():\n  if not torch.cuda.is_available(): print('no GPU'); return 1", True),
        ("device = 'cuda' if torch.cuda.is_available() else 'cpu'\nassert len(x) > 0", False),
        ("def seed():\n  if not torch.cuda.is_available(): return\n  seed_gpu()", False),
        ("assert not torch.cuda.is_available()", False),
        ("if torch.cuda.device_count() > 1: raise OSError", False),
        ("assert torch.distributed.is_available()", False),
        ("assert device in ('cpu', 'cuda')", False),
        ("not valid Python", False),
    ],
)
def test_gpu_guards_are_detected(source, expected):
    path = Path("script.py").resolve()
    path.write_text(source)
    assert find_gpu_guards(str(path)).requires_gpu is expected
