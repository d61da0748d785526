"""A model call before training, such as a summary tool's, is excluded from the first step."""

import pytest

from tests.helpers.scripts import check_scripts

pytestmark = [pytest.mark.smoke, pytest.mark.usefixtures("preloaded")]


def test_parameters_and_results_of_an_earlier_call_are_used_in_the_first_step():
    keras_edits = {'Dense(8, "tanh")': 'Dense(8, "tanh", kernel_regularizer="l2")'}
    penalty = "0.01 * model[0].weight.square().sum()"
    torch_edits = {
        "torch_side.init_like_keras(model)": "with torch.no_grad():\n"
        "    output_total = model(torch.zeros(1, 4)).sum()\n"
        "model.to('cpu')\ntorch_side.init_like_keras(model)\n"
        "nn.init.xavier_uniform_(model[0].weight)",
        "loss = criterion(model(x), y)": f"loss = criterion(model(x), y) + {penalty}",
        "optimizer.step()": "optimizer.step(); output_total += loss.detach()",
        "return total / len(validation.dataset)": f"return total / 30 + float({penalty})",
    }
    check_scripts(keras_edits, torch_edits).assert_passed()


def test_figure_before_the_training_is_no_obstacle():
    """Matplotlib keeps its fonts open, and closes them in a forked process."""
    figure = "import matplotlib.pyplot as plt\nplt.title('x')\nplt.savefig('data.png')\n"
    check_scripts(torch={"def loader(": f"{figure}def loader("}).assert_passed()
