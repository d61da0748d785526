"""Operators that vary the arguments and callbacks of `fit`, or insert conditional code into it."""

import ast

from tests.mutation.conditions import format_conditional, format_scaling
from tests.mutation.editor import KERAS_HOOKS

FIT_ARGUMENTS = {
    "batch_size": ["None", "8", "15", "17", "24"],
    "epochs": ["2", "3", "4", "5"],
    "initial_epoch": ["8", "9", "10"],
    "shuffle": ["False", "True", "'batch'"],
    "steps_per_epoch": ["1", "2", "len(x_train) // 16"],
    "validation_steps": ["1"],
    "validation_freq": ["2", "3", "[1, 2, 4, 6, 8]"],
    "validation_batch_size": ["5", "64"],
    "validation_data": [
        "(x_val[:20], y_val[:20])",
        "(x_train, y_train)",
        "(x_val, y_val, 1.0 + (x_val[:, 0] > 0))",
    ],
    "class_weight": ["None", "{0: 1.0, 1: 1.2, 2: 1.0}", "{0: 2.0, 1: 1.0, 2: 1.0}"],
    "sample_weight": ["1.0 + abs(x_train[:, 0])", "1.0 + 2.0 * (x_train[:, 1] > 1.8)"],
}
STOPPER_ARGUMENTS = {
    "monitor": ["'loss'", "'val_loss'"],
    "min_delta": ["0", "0.005", "0.02", "0.1"],
    "patience": ["0", "1", "2", "3", "4", "5"],
    "mode": ["'min'", "'max'"],
    "baseline": ["0.3", "0.6", "0.8"],
    "restore_best_weights": ["False"],
    "start_from_epoch": ["2", "4", "6"],
}
CALLBACKS = (
    "ReduceLROnPlateau(factor={factor}, patience=1)",
    "ReduceLROnPlateau('loss', factor={factor}, patience=1, min_delta=0.05)",
    "EarlyStopping('loss', patience=1, min_delta=0.05)",
    "EarlyStopping('val_loss', patience={epoch} // 2)",
    "LearningRateScheduler(lambda epoch, lr: lr if epoch < {epoch} else lr * {factor})",
    "LearningRateScheduler(lambda epoch, lr: lr * {factor} ** (epoch == {epoch}))",
    "LearningRateScheduler(lambda epoch, lr: lr * min(1.0, {epoch} / (epoch + 1)))",
    "LambdaCallback(on_epoch_end=lambda epoch, logs: "
    "epoch >= {epoch} and setattr(model, 'stop_training', True))",
)
HOOK_ACTIONS = (
    "self.model.stop_training = True",
    "self.model.optimizer.learning_rate.assign(0.02)",
    "self.model.set_weights([0.9 * weight for weight in self.model.get_weights()])",
    "self.model.layers[-1].bias.assign(0 * self.model.layers[-1].bias)",
    "stopper.wait = 0",
    "stopper.patience = 1",
)


def _set_random_argument(editor, function_name, arguments):
    name = editor.choose_one(arguments)
    editor.set_argument(function_name, name, editor.choose_one(arguments[name]))


def vary_fit_argument(editor):
    _set_random_argument(editor, "model.fit", FIT_ARGUMENTS)


def vary_stopper_argument(editor):
    _set_random_argument(editor, "keras.callbacks.EarlyStopping", STOPPER_ARGUMENTS)


def split_validation_data(editor):
    keywords, index = editor.locate_node(editor.find_node(ast.keyword, "validation_data="))
    keywords[index] = ast.keyword("validation_split", ast.Constant(editor.choose_one([0.1, 0.25])))


def add_callback(editor):
    values = {"epoch": editor.random.randint(1, 5), "factor": editor.choose_one([0.2, 0.5, 0.9])}
    editor.add_callback("keras.callbacks." + editor.choose_one(CALLBACKS).format(**values))


def add_conditional_hook(editor):
    site = editor.choose_one(KERAS_HOOKS)
    if editor.random.random() < 0.3:
        code = format_scaling(editor, site, "self.model.optimizer.learning_rate")
    else:
        code = format_conditional(editor, site, editor.choose_one(HOOK_ACTIONS))
    editor.insert_code(site, code)
