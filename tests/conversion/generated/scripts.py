"""Write a whole Keras training script from a seed."""

import random
import re
import textwrap
from typing import NamedTuple

from tests.conversion.entries.cases import qualify_layers
from tests.conversion.generated.architectures import FAMILIES, Block, draw_mlp, draw_optional


class Task(NamedTuple):
    targets: str
    head: str
    losses: list[str]
    metrics: list[str]
    class_count: int = 0


_LABELS = "np.digitize(signal, np.quantile(signal, [0.3, 0.7]))"
_BINARY = '(signal > np.median(signal)).astype("int64")'
_TASKS = [
    Task(
        _BINARY,
        'Dense(1, activation="sigmoid")',
        ['"binary_crossentropy"', "keras.losses.BinaryCrossentropy(label_smoothing=0.1)"],
        ['"accuracy"', 'keras.metrics.AUC(name="auc")', 'keras.metrics.Recall(name="recall")'],
        class_count=2,
    ),
    Task(
        _LABELS,
        'Dense(3, activation="softmax")',
        ['"sparse_categorical_crossentropy"', "keras.losses.SparseCategoricalCrossentropy()"],
        ['"accuracy"', "keras.metrics.SparseTopKCategoricalAccuracy(k=2)"],
        class_count=3,
    ),
    Task(
        _LABELS,
        "Dense(3)",
        ["keras.losses.SparseCategoricalCrossentropy(from_logits=True)"],
        ['"accuracy"', "keras.metrics.SparseCategoricalAccuracy()"],
        class_count=3,
    ),
    Task(
        f"keras.utils.to_categorical({_LABELS}, 3)",
        'Dense(3, activation="softmax")',
        ['"categorical_crossentropy"', "keras.losses.CategoricalCrossentropy(label_smoothing=0.1)"],
        ['"accuracy"', 'keras.metrics.Precision(name="precision")'],
        class_count=3,
    ),
    Task(
        "signal",
        "Dense(1)",
        ['"mse"', '"mean_absolute_error"', "keras.losses.Huber(delta=0.5)", '"log_cosh"'],
        ['"mae"', "keras.metrics.RootMeanSquaredError()"],
    ),
]
_SETTINGS = {
    "units": [8, 12],
    "depth": [2, 3],
    "dropout": [0.1, 0.3],
    "use_dropout": [True, False],
    "learning_rate": [0.003, 0.01],
    "patience": [1, 2, 3],
    "epochs": [4, 6],
    "batch_size": [16, 20, 32],
}
_IMPORTS = {
    "import keras\nfrom keras import layers": {},
    "from tensorflow import keras\nfrom tensorflow.keras import layers": {},
    "import tensorflow as tf": {"keras": "tf.keras", "layers": "tf.keras.layers"},
}
_OPTIMIZERS = [
    '"adam"',
    '"rmsprop"',
    "keras.optimizers.Adam({learning_rate})",
    "keras.optimizers.Adam(learning_rate={learning_rate}, clipnorm=1.0)",
    "keras.optimizers.AdamW(learning_rate={learning_rate}, weight_decay=1e-2)",
    "keras.optimizers.SGD({learning_rate}, momentum=0.9, nesterov=True)",
    "keras.optimizers.RMSprop(learning_rate={learning_rate})",
    "keras.optimizers.Nadam({learning_rate})",
    "keras.optimizers.Adagrad({learning_rate})",
    "keras.optimizers.Adam(keras.optimizers.schedules.ExponentialDecay({learning_rate}, 5, 0.9))",
]
_ENDINGS = [
    "model.summary()",
    'print("Test:", model.evaluate(TEST_X, y[SPLIT:], verbose=0))',
    'print(model.evaluate(TEST_X, y[SPLIT:], return_dict=True)["loss"])',
    "predictions = model.predict(TEST_X)\nprint(predictions.argmax(axis=-1), predictions.shape)",
    'print(min(history.history["val_loss"]), len(history.epoch))',
    'model.save("model.keras")\nprint(keras.models.load_model("model.keras").predict(TEST_X)[0])',
    'model.save_weights("final.weights.h5")\nmodel.load_weights("final.weights.h5")',
]
_RESIDUAL_BLOCK = """\
def apply_residual_block(h, width):
    h = Dense(width)(h)
    branch = Dense(width, activation="relu")(h)
    return Add()([h, branch])
"""


def generate_script(seed):
    """Return the source of a script. Equal seeds give equal sources."""
    rng = random.Random(seed)
    task = rng.choice(_TASKS)
    branches = [rng.choice(FAMILIES)(rng)] + ([draw_mlp(rng)] if rng.random() < 0.2 else [])
    helpers, model = _write_model(rng, branches, task.head)
    optimizer = rng.choice(_OPTIMIZERS)
    model += _write_compile(rng, task, optimizer)
    if rng.random() < 0.5:
        helpers.append(_write_suite("def build_model():", [*model, "return model"]))
        model = ["model = build_model()"]
    training = [*model, *_write_fit(rng, task, optimizer), *rng.sample(_ENDINGS, 3)]
    if rng.random() < 0.3:
        helpers.append(_write_suite("def main():", training))
        training = [_write_suite('if __name__ == "__main__":', ["main()"])]
    body = "\n\n\n".join([_write_data(branches, task), *helpers, "\n".join(training)])
    for name, rows in (("TRAIN_X", ":SPLIT"), ("TEST_X", "SPLIT:")):
        body = body.replace(name, f"[x[{rows}], extra[{rows}]]" if branches[1:] else f"x[{rows}]")
    return _add_header(rng, body)


def _write_suite(header, lines):
    return header + "\n" + textwrap.indent("\n".join(lines), "    ")


def _write_data(branches, task):
    arrays = (f"{name} = {item.data}" for name, item in zip(("x", "extra"), branches, strict=False))
    signal = "signal = x.reshape(ROWS, -1)[:, :3].mean(1) / x.std() + rng.normal(0, 0.3, ROWS)"
    lines = ["ROWS, SPLIT = 90, 70", "rng = np.random.default_rng(0)", *arrays, signal]
    return "\n".join([*lines, f"y = {task.targets}"])


def _write_layers(layers, template):
    return [
        _write_suite(item.header, _write_layers(item.layers, template))
        if isinstance(item, Block)
        else template.replace("LAYER", qualify_layers(item))
        for item in layers
    ]


def _write_model(rng, branches, head):
    """Return the helper functions, and the statements that assign `model`."""
    if len(branches) > 1 or rng.random() < 0.35:
        return _write_functional(rng, branches, head)
    shape, layers = branches[0].shape, [*branches[0].layers, head]
    layers.insert(0, f"keras.Input(shape={shape})")
    if any(isinstance(item, Block) for item in layers) or rng.random() < 0.3:
        return [], ["model = keras.Sequential()", *_write_layers(layers, "model.add(LAYER)")]
    return [], [_write_suite("model = keras.Sequential([", _write_layers(layers, "LAYER,")), "])"]


def _write_functional(rng, branches, head):
    lines, inputs = [], []
    for name, branch in zip(("h", "side"), branches, strict=False):
        inputs.append(f"{name}_input")
        shape = branch.shape.replace("x.", "extra.") if name == "side" else branch.shape
        lines += [f"{inputs[-1]} = keras.Input(shape={shape})", f"{name} = {inputs[-1]}"]
        lines += _write_layers(branch.layers, f"{name} = LAYER({name})")
    if len(branches) > 1:
        lines.append(f"h = layers.{rng.choice(['Concatenate()', 'concatenate'])}([h, side])")
    helpers = draw_optional(rng, qualify_layers(_RESIDUAL_BLOCK).rstrip(), probability=0.3)
    lines += ["h = apply_residual_block(h, {units})"] * len(helpers)
    tensors = f"[{', '.join(inputs)}]" if len(inputs) > 1 else inputs[0]
    lines += [f"outputs = {qualify_layers(head)}(h)", f"model = keras.Model({tensors}, outputs)"]
    return helpers, lines


def _write_compile(rng, task, optimizer):
    lines = draw_optional(rng, f"optimizer = {optimizer}", probability=0.3)
    metrics = rng.sample(task.metrics, rng.randrange(3))
    arguments = [f"optimizer={'optimizer' if lines else optimizer}"]
    arguments += [f"loss={rng.choice(task.losses)}"]
    arguments += [f"metrics=[{', '.join(metrics)}]"] * bool(metrics)
    return [*lines, f"model.compile({', '.join(arguments)})"]


def _write_fit(rng, task, optimizer):
    options = ["patience={patience}", *draw_optional(rng, "restore_best_weights=True")]
    options += draw_optional(rng, "min_delta=1e-3", 'monitor="loss"', "start_from_epoch=1")
    callbacks = [f"EarlyStopping({', '.join(options)})"]
    callbacks += draw_optional(
        rng,
        'ModelCheckpoint("best.keras", save_best_only=True)',
        'CSVLogger("log.csv")',
        "TerminateOnNaN()",
        probability=0.4,
    )
    callbacks += draw_optional(
        rng,
        "ReduceLROnPlateau(factor=0.5, patience=1)",
        "LearningRateScheduler(lambda epoch, rate: rate * 0.9)",
        probability=0.4 * ("schedules" not in optimizer),
    )
    first, *others = (f"keras.callbacks.{code}" for code in callbacks)
    lines = rng.choice(
        [
            [f"callbacks = [{', '.join([first, *others])}]"],
            [f"stopper = {first}", f"callbacks = [{', '.join(['stopper', *others])}]"],
            [f"callbacks = [{first}]", *(f"callbacks.append({code})" for code in others)],
        ]
    )
    class_weights = ", ".join(f"{label}: {1 + label / 2}" for label in range(task.class_count))
    weights = ["sample_weight=rng.uniform(0.5, 2, SPLIT)"]
    weights += [f"class_weight={{{class_weights}}}"] * bool(task.class_count)
    arguments = ["TRAIN_X", "y[:SPLIT]", "epochs={epochs}", "batch_size={batch_size}"]
    arguments += [rng.choice(["validation_split=0.2", "validation_data=(TEST_X, y[SPLIT:])"])]
    arguments += draw_optional(rng, *weights, probability=0.3)
    arguments += draw_optional(rng, "verbose=0", "verbose=2", "shuffle=False")
    fit = f"history = model.fit({', '.join(arguments)}, callbacks=callbacks)"
    return [*lines, fit, 'print(history.history["loss"][-1])']


def _add_header(rng, body):
    """Return the script for `body`, whose settings become constants or command-line flags."""
    values = {name: rng.choice(items) for name, items in _SETTINGS.items() if f"{{{name}}}" in body}
    has_flags = rng.random() < 0.3
    body = re.sub(r"\{(\w+)\}", lambda m: f"args.{m[1]}" if has_flags else m[1].upper(), body)
    settings = [f"{name.upper()} = {value}" for name, value in values.items()]
    if has_flags:
        flags = (
            f'parser.add_argument("--{name}", type={type(value).__name__}, default={value})'
            for name, value in values.items()
        )
        settings = ["parser = argparse.ArgumentParser()", *flags, "args = parser.parse_args()"]
    imports, prefixes = rng.choice(list(_IMPORTS.items()))
    body = re.sub(r"(?<![\w.])(keras|layers)(?=\.)", lambda m: prefixes.get(m[1], m[1]), body)
    header = ["import argparse", ""] * has_flags + ["import numpy as np", imports, ""]
    return "\n".join([*header, *settings, "", body, ""])
