"""The cases of the losses, metrics, regularizers, optimizers, schedules and callbacks."""

from tests.conversion.entries.cases import (
    Case,
    format_sequential,
    mark_unconverted,
    restrict_version,
)

_HEADS = {
    "linear": ((4,), "Dense(3)", "draw_floats(3, seed=1)"),
    "scalar": ((4,), "Dense(1)", "draw_floats(seed=1)"),
    "binary": ((4,), 'Dense(1, "sigmoid")', "draw_labels(2)"),
    "binary logits": ((4,), "Dense(1)", "draw_labels(2)"),
    "multilabel": ((4,), 'Dense(3, "sigmoid")', "draw_labels(2, 3)"),
    "one-hot": ((4,), 'Dense(7, "softmax")', "draw_one_hot(7)"),
    "one-hot logits": ((4,), "Dense(7)", "draw_one_hot(7)"),
    "one-hot sigmoid": ((4,), 'Dense(7, "sigmoid")', "draw_one_hot(7)"),
    "one-hot softplus": ((4,), 'Dense(7, "softplus")', "draw_one_hot(7)"),
    "sparse": ((4,), "Dense(7) | Softmax()", "draw_labels(7)"),
    "sparse column": ((4,), 'Dense(7) | Activation("softmax")', "draw_labels(7, 1)"),
    "sparse logits": ((4,), "Dense(7)", "draw_labels(7)"),
    "sparse softplus": ((4,), 'Dense(7, "softplus")', "draw_labels(7)"),
    "clipped": ((4,), "Dense(1) | ReLU(max_value=0.9) | Rescaling(0.9, 0.05)", "draw_labels(2)"),
    "sparse steps": ((5, 4), 'TimeDistributed(Dense(3, "softmax"))', "draw_labels(3, 5)"),
    "one-hot steps": ((5, 4), 'Conv1D(3, 1, activation="softmax")', "draw_one_hot(3, 5)"),
    "sigmoid steps": ((5, 4), 'TimeDistributed(Dense(3, "sigmoid"))', "draw_one_hot(3, 5)"),
    "softmax over steps": ((5, 4), "Dense(3) | Softmax(axis=1)", "draw_one_hot(3, 5)"),
}
_WEIGHTS = "sample_weight=1 + draw_labels(3) / 2"
_TWO_OUTPUTS = """\
inputs = keras.Input((4,))
first = layers.Dense(3, "softmax", name="kind")(inputs)
second = layers.Dense(1, name="amount")(inputs)
model = keras.Model(inputs, [first, second])
x, y = draw_floats(4), [draw_labels(3), draw_floats(1)]"""


def format_head(head):
    shape, stack, y = _HEADS[head]
    return f"{format_sequential(shape, stack)}\nx, y = draw_floats(*{shape}), {y}"


def create_evaluation(head, loss, metrics="[]", options=""):
    lines = [
        _TWO_OUTPUTS if head == "two outputs" else format_head(head),
        f'model.compile("sgd", {loss}, metrics={metrics})',
        "yield model, x",
        f"logs = model.evaluate(x, y, batch_size=6, return_dict=True, {options})",
        "yield logs, model.predict_on_batch(x)"
        + ", model.evaluate(x, y), model.predict(x, batch_size=6)" * (head == "two outputs"),
    ]
    is_data_needed = "compute_" in loss + metrics or "hinge" in metrics
    name = f"{head} {loss} {metrics} {options}".strip()
    return Case(name, "\n".join(lines), traced_yield_count=1 + is_data_needed)


def create_training(optimizer='"sgd"', stack="Dense(3)", options="", results="", shape=(4,)):
    x = "draw_tokens(4)" if stack.startswith("Embedding") else f"draw_floats(*{shape})"
    lines = [
        format_sequential(shape, stack),
        f"x, y = {x}, draw_floats(3, seed=1)",
        f'model.compile({optimizer}, "mse")',
        "yield model, x",
        f"history = model.fit(x, y, 4, {2 + bool(options)}, verbose=0, shuffle=False, {options})",
        f"yield history.history, model.predict_on_batch(x), {results}",
    ]
    name = f"{optimizer} {stack} {options}".strip()
    return Case(name, "\n".join(lines), traced_yield_count=1 + bool(options))


def create_callback(code, results="", optimizer='"sgd"'):
    options = f"validation_split=0.3, callbacks=[callbacks.{code}]"
    return create_training(optimizer, options=options, results=results)


_REGRESSION = '["mae", "mse", "mape", "msle", "cosine_similarity"]'
_COUNTS = (
    "[metrics.TruePositives(), metrics.FalsePositives(0.3), metrics.TrueNegatives(),"
    " metrics.FalseNegatives(thresholds=HALF), metrics.Precision(), metrics.Recall(0.4),"
    ' metrics.AUC(name="roc"), metrics.AUC(50, "PR", name="pr"), "accuracy"]'
)
OBJECTIVES = [
    create_evaluation("linear", '"mse"', _REGRESSION),
    create_evaluation("linear", "losses.MeanAbsoluteError()", "[metrics.LogCoshError()]", _WEIGHTS),
    create_evaluation("scalar", '"huber"', "[metrics.RootMeanSquaredError(), metrics.R2Score()]"),
    create_evaluation("linear", "losses.Huber(HALF)", "[metrics.CosineSimilarity()]", _WEIGHTS),
    create_evaluation("linear", "losses.Huber(delta=HALF)", "[compute_batch_error]"),
    create_evaluation("scalar", '"mean_absolute_percentage_error"', "[metrics.MeanSquaredError()]"),
    create_evaluation("linear", "losses.MeanSquaredLogarithmicError()"),
    create_evaluation("linear", "losses.LogCosh()", options=_WEIGHTS),
    create_evaluation("linear", '"cosine_similarity"', options=_WEIGHTS),
    create_evaluation("linear", "losses.CosineSimilarity()"),
    create_evaluation("linear", "compute_cubic_error", "[compute_cubic_error]", _WEIGHTS),
    create_evaluation("one-hot softplus", '"poisson"', "[metrics.Poisson()]"),
    create_evaluation("binary logits", '"hinge"', '["squared_hinge"]'),
    create_evaluation("linear", "losses.SquaredHinge()", "[metrics.Hinge()]"),
    create_evaluation(
        "one-hot", "losses.KLDivergence()", '["accuracy", "categorical_crossentropy"]'
    ),
    create_evaluation("binary", '"binary_crossentropy"', _COUNTS),
    create_evaluation("binary", '"binary_crossentropy"', "[compute_agreement]", _WEIGHTS),
    create_evaluation("clipped", '"binary_crossentropy"', '["acc", metrics.Accuracy()]'),
    create_evaluation(
        "binary logits",
        "losses.BinaryCrossentropy(from_logits=True, label_smoothing=0.2)",
        "[metrics.BinaryAccuracy(threshold=0.0)]",
    ),
    create_evaluation("multilabel", '"binary_crossentropy"', '["accuracy", "binary_accuracy"]'),
    create_evaluation("multilabel", '"mse"', '["binary_crossentropy", "AUC", "Precision"]'),
    create_evaluation("one-hot", '"binary_crossentropy"', '["accuracy"]'),
    create_evaluation(
        "one-hot",
        "losses.CategoricalCrossentropy(label_smoothing=0.1)",
        '["top_k_categorical_accuracy", metrics.TopKCategoricalAccuracy(2, name="top"),'
        ' metrics.F1Score("macro"), metrics.Precision(top_k=2), metrics.Recall(class_id=3)]',
        _WEIGHTS,
    ),
    create_evaluation(
        "one-hot logits", "losses.CategoricalCrossentropy(True)", '["categorical_accuracy"]'
    ),
    create_evaluation("one-hot sigmoid", '"categorical_crossentropy"', '["accuracy"]'),
    create_evaluation("one-hot softplus", '"categorical_crossentropy"'),
    create_evaluation("one-hot steps", '"categorical_crossentropy"', '["accuracy"]'),
    create_evaluation("sigmoid steps", '"categorical_crossentropy"'),
    create_evaluation(
        "sparse",
        '"sparse_categorical_crossentropy"',
        '["accuracy", metrics.SparseTopKCategoricalAccuracy(k=TWO)]',
    ),
    create_evaluation("sparse column", "compute_label_error", '["accuracy"]'),
    create_evaluation(
        "sparse column",
        "losses.sparse_categorical_crossentropy",
        '["acc", "sparse_categorical_accuracy", "mae"]',
    ),
    create_evaluation("sparse logits", "losses.SparseCategoricalCrossentropy(from_logits=True)"),
    create_evaluation("sparse softplus", '"sparse_categorical_crossentropy"', options=_WEIGHTS),
    create_evaluation("sparse steps", '"sparse_categorical_crossentropy"', '["accuracy"]'),
    create_evaluation(
        "two outputs",
        '["sparse_categorical_crossentropy", "mse"], loss_weights=[2.0, 0.5]',
        '{"kind": ["accuracy"], "amount": ["mae"]}',
    ),
    *mark_unconverted(
        create_evaluation("linear", 'losses.MeanSquaredError(reduction="sum")'),
        create_evaluation("linear", '"categorical_hinge"'),
        create_evaluation("linear", '"mse"', "[losses.Huber()]"),
        create_evaluation("linear", '"mse"', "[losses.cosine_similarity]"),
        create_evaluation("linear", '"mse", weighted_metrics=["mae"]'),
        create_evaluation("one-hot", '"mse"', "[metrics.F1Score()]"),
        create_evaluation("binary", '"mse"', "[metrics.Precision([0.3, 0.6])]"),
        create_evaluation("binary logits", '"mse"', "[metrics.AUC(from_logits=True)]"),
        create_evaluation("sparse", "losses.SparseCategoricalCrossentropy(ignore_class=0)"),
        create_evaluation("softmax over steps", '"categorical_crossentropy"'),
        create_evaluation("one-hot sigmoid", '"mse"', '["categorical_crossentropy"]'),
    ),
]

_OPTIMIZERS = (
    '"sgd"', '"Adam"', '"rmsprop"', '"adamw"', '"nadam"', '"adamax"', '"adagrad"',
    "optimizers.SGD(0.1, 0.9, nesterov=True, weight_decay=0.1, clipvalue=0.1)",
    "optimizers.Adam(0.1, 0.8, 0.9, 1e-2, amsgrad=True, clipnorm=0.1)",
    "optimizers.AdamW(learning_rate=0.1, weight_decay=HALF, global_clipnorm=0.1)",
    "optimizers.RMSprop(0.01, rho=0.8, momentum=0.5, epsilon=1e-2, centered=True)",
    "optimizers.Nadam(0.1, beta_1=0.8)", "optimizers.Adamax(0.1, beta_2=0.5)",
    "optimizers.Adagrad(0.1, initial_accumulator_value=1.0)", "optimizers.Adadelta(9.0, rho=0.5)",
)  # fmt: skip
_SCHEDULES = (
    "ExponentialDecay(0.1, 2, 0.5)", "ExponentialDecay(0.1, TWO, HALF, staircase=True)",
    "InverseTimeDecay(0.1, 2, 0.5, True)", "PolynomialDecay(0.1, 4, 0.01, power=2.0)",
    "CosineDecay(0.1, 4, alpha=0.1)", "CosineDecay(0.01, 3, warmup_target=0.1, warmup_steps=2)",
    "PiecewiseConstantDecay([1, 3], [0.1, 0.05, 0.01])",
)  # fmt: skip
_STACKS = (
    'Dense(3, kernel_regularizer="l2", bias_regularizer=regularizers.L1(0.1))',
    "Dense(3, kernel_regularizer=regularizers.l1_l2(l1=0.1, l2=HALF), bias_regularizer=NOTHING)",
    "Dense(4, trainable=False, kernel_regularizer=regularizers.l2(0.1)) | Dense(3)",
    "Dense(3) | BatchNormalization(momentum=0.5, gamma_regularizer=regularizers.L2())",
    "Dense(3) | BatchNormalization(trainable=NO)",
    "Embedding(6, 3, mask_zero=True) | LSTM(3, return_sequences=True) | SimpleRNN(3)",
    'Embedding(6, 3, embeddings_regularizer="l1") | GRU(3, bias_regularizer=regularizers.l2(0.1))',
    'Embedding(6, 3, trainable=NO) | Bidirectional(LSTM(2, recurrent_regularizer="l2")) | Dense(3)',
    'Reshape((4, 1)) | SeparableConv1D(1, 2, pointwise_regularizer="l2") | Flatten()',
)
OPTIMIZERS = list(map(create_training, _OPTIMIZERS))
"""Their script has no embedding, with which Keras 2's clipping does not convert."""
TRAINING = [
    *(create_training(f"optimizers.SGD(schedules.{code}, 0.5)") for code in _SCHEDULES),
    *(create_training("optimizers.SGD(0.1)", stack) for stack in _STACKS),
    create_training("optimizers.Adam(0.1)", "Embedding(6, 3) | GlobalAveragePooling1D()"),
    create_training("optimizers.RMSprop(0.1)", "Embedding(6, 3) | GlobalAveragePooling1D()"),
    create_training(options=f"{_WEIGHTS}, validation_split=0.25"),
    create_training(options="class_weight={0: 2.0, 1: 0.5, 2: 1.0}, validation_data=(x, y)"),
    create_callback("EarlyStopping(min_delta=9, patience=1, restore_best_weights=True)"),
    create_callback("ReduceLROnPlateau(min_delta=9, patience=1, factor=HALF)"),
    create_callback("LearningRateScheduler(lambda epoch, rate: rate * 2)"),
    create_callback("LearningRateScheduler(lambda epoch: 0.1 / (1 + epoch))"),
    create_callback("TerminateOnNaN()"),
    create_callback('TensorBoard("logs")', 'any(Path("logs").rglob("events.*"))'),
    create_callback('CSVLogger("log.csv")', 'np.loadtxt("log.csv", delimiter=",", skiprows=1)'),
    create_callback(
        'ModelCheckpoint("best.keras", mode="max", save_best_only=True)',
        'model.load_weights("best.keras") and None, model.predict_on_batch(x)',
    ),
    *restrict_version(2, create_training("optimizers.SGD(lr=0.5)")),
    *mark_unconverted(
        create_training("optimizers.Adam(use_ema=True)"),
        create_training('"ftrl"'),
        create_training("optimizers.SGD(schedules.PolynomialDecay(0.1, 2, cycle=True))"),
        create_training("optimizers.SGD(schedules.CosineDecayRestarts(0.1, 2))"),
        create_callback("LambdaCallback()"),
    ),
]
