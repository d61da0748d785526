"""A fix uses the script's own names and its trainer, and passes once it is applied as printed."""

import re

import pytest

import parity
from tests.checks.scripts.test_pairs import copy_pair
from tests.helpers.scripts import TORCH, apply_edits, write_scripts

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("preloaded")]


def get_findings(scripts, **options):
    return {finding.name: finding for finding in parity.check(*scripts, **options).findings}


def test_fixes_use_the_variable_names_of_the_script():
    scripts = write_scripts({"SGD(0.1)": "Adam(0.1)"})
    edits = {
        "torch_side.init_like_keras(model)\n": "",
        "optim.SGD": "optim.Adam",
        "        optimizer.zero_grad()\n": "",
        "best - 1e-3": "best - 0",
    }
    source = re.sub(r"\bmodel\b", "net", apply_edits(TORCH, edits)).replace("optimizer", "opt")
    scripts[1].write_text(source)
    findings = get_findings(scripts, accept=["min-delta-ignored"])
    assert findings["initializer"].snippet == "torch_side.init_like_keras(net)"
    assert findings["epsilon-placement"].snippet.startswith("opt = torch_side.Adam(net.param")
    assert findings["missing-zero-grad"].fix.startswith("Call opt.zero_grad() in")
    assert findings["min-delta"].accepted


def test_fix_names_the_child_of_a_model_whose_forward_is_called_directly():
    wrapper = """\
class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    def forward(self, x):
        return self.layers(x)
model = Network()
"""
    start, end = TORCH.index("model = nn.Sequential"), TORCH.index("optimizer = ")
    edits = {
        TORCH[start:end]: wrapper,
        "criterion(model(x), y)": "criterion(model.forward(x), y)",
        "        optimizer.step()": "        nn.utils.clip_grad_norm_(model.parameters(), 0.01)\n"
        "        optimizer.step()",
    }
    findings = get_findings(write_scripts(torch=edits | {"= model(x)": "= model.forward(x)"}))
    assert findings["initializer"].snippet == "torch_side.init_like_keras(model.layers)"
    assert "clip_grad_norm_" in findings["clipping"].source


def test_lightning_fixes_pass_as_printed():
    scripts = copy_pair("lightning_trainer")
    plateau = "keras.callbacks.ReduceLROnPlateau(patience=1), "
    scripts[0].write_text(
        apply_edits(scripts[0].read_text(), {"callbacks=[": f"callbacks=[{plateau}"})
    )
    edits = {"nn.init.zeros_(module.bias)": "module.reset_parameters()", "patience=3": "patience=4"}
    source = apply_edits(scripts[1].read_text(), edits)
    scripts[1].write_text(source)
    findings = get_findings(scripts)
    assert list(findings) == ["initializer", "momentum-form", "plateau", "patience-off-by-one"]
    optimizer = findings["momentum-form"].snippet
    assert optimizer.startswith("return torch_side.SGD(self.parameters(), ")
    assert "self.plateau.step({'val_loss': value})" in findings["plateau"].fix

    fixes = {
        "import torch\n": "import torch, torch_side\n",
        "\n    def forward": f"        {findings['initializer'].snippet}\n\n    def forward",
        "return torch.optim.SGD(self.parameters(), lr=self.hparams.lr, momentum=0.9)": (
            f"optimizer = {optimizer.removeprefix('return ')}\n"
            f"        {findings['plateau'].snippet}\n"
            "        return optimizer\n\n"
            "    def on_train_epoch_end(self):\n"
            "        self.plateau.step({'val_loss': self.trainer.callback_metrics['val_loss']})"
        ),
        "    checkpoint = ": "    {}; {}\n    checkpoint = ".format(
            *findings["patience-off-by-one"].snippet.splitlines()
        ),
    }
    scripts[1].write_text(apply_edits(source, fixes))
    parity.check(*scripts).assert_passed()
