"""The cases of the layers, their initializers and the tensor operations."""

from parity.equivalents.activations import ACTIVATIONS
from tests.conversion.entries.cases import (
    Case,
    format_functional,
    format_sequential,
    mark_unconverted,
    qualify_layers,
    restrict_version,
)

VECTOR, SEQUENCE, IMAGE, VOLUME = (6,), (7, 4), (7, 6, 3), (4, 5, 4, 2)
MASKED = "Embedding(6, 4, mask_zero=True)"
_KERAS_3_ACTIVATIONS = ("relu6", "celu", "hard_sigmoid", "hard_silu", "hard_tanh", "log_softmax")


def create_prediction(name, construction, x):
    lines = [construction, f"x = {x}", "yield model, x", "yield model.predict_on_batch(x)"]
    return Case(name, "\n".join(lines), traced_yield_count=1)


def create_stacks(shape, *stacks, x=None, forms=(format_sequential,)):
    return [
        create_prediction(
            f"{form.__name__.removeprefix('format_')} {shape} {stack}",
            form(shape, stack),
            x or f"draw_floats(*{shape})",
        )
        for stack in stacks
        for form in forms
    ]


def create_both_forms(shape, *stacks, x=None):
    """Return both forms, for layers that a `forward` method computes without a module."""
    return create_stacks(shape, *stacks, x=x, forms=(format_sequential, format_functional))


def create_token_stacks(*stacks):
    return create_both_forms((7,), *stacks, x="draw_tokens(7)")


def create_graphs(shapes, *codes, x=None):
    """Return Functional models over the inputs `a` and `b`. The last statement is the output."""
    names = "ab"[: len(shapes)]
    inputs = [f"{name}_input = keras.Input({shape})" for name, shape in zip(names, shapes)]  # noqa: B905
    arrays = ", ".join(f"draw_floats(*{shape}, seed={i})" for i, shape in enumerate(shapes))
    tensors = ", ".join(f"{name}_input" for name in names)
    if len(shapes) > 1:
        arrays, tensors = f"[{arrays}]", f"[{tensors}]"
    cases = []
    for code in codes:
        *statements, output = qualify_layers(code).replace("; ", "\n").split("\n")
        lines = [*inputs, *(f"{name} = {name}_input" for name in names), *statements]
        lines += [f"output = {output}", f"model = keras.Model({tensors}, output)"]
        name = f"{shapes} {code}".replace("\n", "; ")
        cases.append(create_prediction(name, "\n".join(lines), x or arrays))
    return cases


def create_masked_graphs(*codes):
    return create_graphs([(7,)], *(f"a = {MASKED}(a); {c}" for c in codes), x="draw_tokens(7)")


def create_distributions(comparison, shape, *stacks):
    body = "{}\nyield model, 1 + draw_floats(*{})"
    return [
        Case(
            f"{comparison} {stack}", body.format(format_sequential(shape, stack), shape), comparison
        )
        for stack in stacks
    ]


def list_activations(names):
    return [f'Activation("{name}")' for name in names]


DENSE = [
    *create_stacks(
        VECTOR,
        'Dense(TWO * 2, RELU, use_bias=False) | Dense(3, activation=NOTHING, dtype="float32")',
        "Dense(3, activation=tf.nn.leaky_relu) | Dense(3, keras.activations.swish)",
        "Dense(3, activation=LeakyReLU(0.1)) | Dense(3, activation=lambda x: x * tf.tanh(x))",
        "BatchNormalization() | LayerNormalization()",
        "BatchNormalization(epsilon=0.1, center=False) | LayerNormalization(-1, 0.1, False)",
        "BatchNormalization(scale=False)",
        "GroupNormalization(2)",
        "PReLU() | Identity() | Dropout(0.5) | GaussianNoise(1.0) | GaussianDropout(0.5)",
    ),
    *create_both_forms(
        VECTOR,
        *list_activations(name for name in ACTIVATIONS if name not in _KERAS_3_ACTIVATIONS),
        "LeakyReLU() | LeakyReLU(0.1) | ELU() | ELU(HALF)",
        "ReLU(negative_slope=0.1) | ReLU(max_value=0.5) | ReLU()",
        "Rescaling(1 / 4) | Rescaling(HALF + 1, offset=-1)",
    ),
    *create_both_forms(
        IMAGE,
        'Conv2D(4, 1, activation="softmax") | BatchNormalization(axis=3) | Dense(2)',
        "Conv2D(4, 1) | Softmax(axis=1) | PReLU(shared_axes=[1, 2]) | LayerNormalization()",
        "GroupNormalization(-1, epsilon=0.1) | Conv2D(4, 1) | GroupNormalization(-TWO // 2)",
    ),
    *create_token_stacks("Embedding(6, THREE) | Flatten()", "Embedding(6, 6, weights=[MATRIX])"),
    create_prediction(
        "InputLayer",
        "model = keras.Sequential([layers.InputLayer((6,)), layers.Dense(2)])",
        "draw_floats(6)",
    ),
    *restrict_version(
        3,
        *create_both_forms(VECTOR, *list_activations(_KERAS_3_ACTIVATIONS)),
        *create_stacks(VECTOR, "Dense(9, RELU6)", "RMSNormalization(epsilon=0.1)"),
    ),
    *restrict_version(2, *mark_unconverted(*create_stacks(VECTOR, 'Activation("hard_sigmoid")'))),
    *mark_unconverted(
        *create_stacks(
            SEQUENCE,
            'Dense(2, dtype="float16")',
            'Dense(2, kernel_constraint="non_neg")',
            'Dense(2, activity_regularizer="l2")',
            'Dense(2, "exponential")',
            "BatchNormalization(axis=1)",
            "LayerNormalization(scale=False)",
            "PReLU()",
            "ReLU(threshold=0.5)",
            "ReLU(max_value=1.0, negative_slope=0.1)",
            "Dropout(0.5, noise_shape=(None, 1, 4))",
            "Rescaling(2.0, offset=[1.0, 2.0, 3.0, 4.0])",
        )
    ),
]

SPATIAL = [
    *create_stacks(
        SEQUENCE,
        'Conv1D(4, 2, padding="causal", dilation_rate=2) | Conv1D(2, 4, padding=SAME, groups=2)',
        'Conv1D(3, 3, 2, "causal") | Conv1D(2, THREE, TWO, "same") | Flatten() | Dense(2)',
        'DepthwiseConv1D(2, depth_multiplier=2) | SeparableConv1D(3, 3, 2, "same")',
        'Conv1DTranspose(2, 3, 2, "same") | Conv1DTranspose(2, 1, 2) | Flatten() | Dense(2)',
    ),
    *create_stacks(
        IMAGE,
        'Conv2D(4, PAIR, activation="relu") | Conv2D(2, (2, 4), padding="same", use_bias=NO)',
        'Conv2D(4, (3, 2), (2, 3), "same") | Conv2D(2, 1, 2) | Flatten() | Dense(2)',
        'Conv2D(4, 2, dilation_rate=(2, 3), padding="same") | Conv2D(2, [2, 2], dilation_rate=2)',
        'DepthwiseConv2D(3, 2, "same", 2) | Flatten() | Dense(2)',
        'SeparableConv2D(4, 2, depth_multiplier=2, dilation_rate=2, activation="tanh")',
        "Conv2DTranspose(2, (3, 2), (2, 3)) | Flatten() | Dense(2)",
        'Conv2DTranspose(2, (4, 1), 2, "same", use_bias=False) | Flatten() | Dense(2)',
        "Resizing(4, 9)",
    ),
    *create_stacks(
        VOLUME,
        'Conv3D(2, 2, (1, 2, 2), "same") | Conv3DTranspose(2, 3, 2, "same")',
        'MaxPooling3D(padding="same") | UpSampling3D((1, 2, 3)) | AveragePooling3D(2)',
        "ZeroPadding3D((1, 0, 2)) | Cropping3D(((0, 1), (1, 0), (1, 2))) | GlobalMaxPooling3D()",
        "GlobalAveragePooling3D()",
    ),
    *create_both_forms(
        SEQUENCE,
        'MaxPooling1D(3, 2, "same") | AveragePooling1D(3, 1, "same") | Flatten() | Dense(2)',
        'AveragePooling1D(2, padding="same") | UpSampling1D(3) | MaxPooling1D()',
        "ZeroPadding1D((1, 2)) | Cropping1D() | ZeroPadding1D(2) | Flatten() | Dense(2)",
        "GlobalMaxPooling1D(keepdims=True)",
        "Conv1D(2, 2) | GlobalAveragePooling1D()",
        "Permute((2, 1)) | Reshape((-1, TWO)) | Reshape((4, 7)) | Dense(2)",
        "Flatten() | RepeatVector(3) | Lambda(lambda x: x[:, 1:, :5] * 2) | Flatten() | Dense(2)",
    ),
    *create_both_forms(
        IMAGE,
        'MaxPooling2D(padding="same") | AveragePooling2D((2, 1), strides=1)',
        'MaxPooling2D(PAIR, 1, "same") | AveragePooling2D(2, padding="same")',
        'UpSampling2D(PAIR) | UpSampling2D(interpolation="bilinear")',
        "ZeroPadding2D(((1, 0), (2, 3))) | Cropping2D((1, 2)) | Flatten() | Dense(2)",
        "Conv2D(2, 2) | GlobalMaxPooling2D()",
        "Conv2D(2, 2) | GlobalAveragePooling2D(keepdims=True) | Conv2D(3, 1)",
        "Conv2D(2, 2) | Reshape((6, 10)) | Conv1D(2, 2) | Permute((2, 1))",
    ),
    *create_both_forms(
        VOLUME,
        "TimeDistributed(Conv2D(2, 2, activation=RELU)) | TimeDistributed(MaxPooling2D())"
        " | TimeDistributed(Flatten()) | TimeDistributed(Dense(2))",
    ),
    *mark_unconverted(
        *create_stacks(
            IMAGE,
            'AveragePooling2D(3, 2, "same")',
            'UpSampling2D(interpolation="bicubic")',
            'Resizing(3, 3, "nearest")',
            "Resizing(3, 3, crop_to_aspect_ratio=True)",
            'ZeroPadding2D(data_format="channels_first")',
            'GlobalMaxPooling2D("channels_first")',
            'Flatten(data_format="channels_first")',
            "Conv2DTranspose(2, 3, 2, output_padding=1)",
            "TimeDistributed(Dense(2), trainable=False)",
        ),
        *restrict_version(3, *create_stacks(IMAGE, "TimeDistributed(BatchNormalization())")),
    ),
]

RECURRENT = [
    *create_both_forms(
        SEQUENCE,
        "LSTM(3, return_sequences=True) | GRU(3, return_sequences=YES) | SimpleRNN(2)",
        "Bidirectional(GRU(2, return_sequences=True)) | Bidirectional(LSTM(TWO))",
    ),
    *create_stacks(
        SEQUENCE,
        'LSTM(3, RELU, recurrent_activation="hard_sigmoid", dropout=HALF, use_bias=False)',
        "GRU(3, activation=None, recurrent_dropout=0.5, unroll=True)",
        "GRU(3, recurrent_activation=keras.activations.hard_sigmoid)",
        'Bidirectional(SimpleRNN(3, "relu", use_bias=False))',
        "Conv1D(3, 2) | LSTM(2, activation=keras.activations.tanh, return_sequences=NO)",
    ),
    *create_token_stacks(
        f"{MASKED} | LSTM(3)",
        f"{MASKED} | GRU(3, return_sequences=True) | SimpleRNN(2)",
        f"{MASKED} | Bidirectional(LSTM(2, return_sequences=True)) | GlobalAveragePooling1D()",
        f"{MASKED} | TimeDistributed(Dense(3)) | GlobalAveragePooling1D()",
    ),
    *create_stacks(
        (7,),
        f"{MASKED} | LSTM(3, return_sequences=True) | Flatten()",
        f"{MASKED} | Conv1D(3, 2) | GRU(2)",
        f"{MASKED} | GlobalMaxPooling1D()",
        *(
            f"{MASKED} | {stack} | GlobalAveragePooling1D()"
            for stack in (
                'Dense(3, "relu") | Dropout(0.1) | SpatialDropout1D(0.1) | LayerNormalization()',
                "LeakyReLU() | ReLU() | ELU() | GaussianNoise(0.1) | Identity()",
                "PReLU(shared_axes=[1]) | AlphaDropout(0.1) | GaussianDropout(0.1)",
                "Rescaling(2.0, 1.0)",
                "Lambda(lambda x: x + 1)",
                "ZeroPadding1D()",
            )
        ),
        x="draw_tokens(7)",
    ),
    *restrict_version(
        3,
        *create_token_stacks(f"{MASKED} | RMSNormalization() | GlobalAveragePooling1D()"),
    ),
    *create_both_forms(SEQUENCE, "Masking() | GRU(2)", x="draw_padded(7, 4)"),
    *create_both_forms(SEQUENCE, "Masking(-1.0) | Flatten()", x="draw_padded(7, 4, -1)"),
    *create_masked_graphs(
        "GlobalAveragePooling1D()(Concatenate()([a, Dense(2)(a)]))",
        "GlobalAveragePooling1D()(a * 2 + 1)",
        "a += Dense(4)(a); GlobalAveragePooling1D()(a)",
    ),
    *mark_unconverted(
        *create_stacks(
            SEQUENCE,
            "LSTM(2, go_backwards=True)",
            "LSTM(2, unit_forget_bias=False)",
            'LSTM(2, activation="softmax")',
            'GRU(2, bias_initializer="ones")',
            "GRU(2, reset_after=False)",
            'Bidirectional(LSTM(2), merge_mode="sum")',
            "Bidirectional(LSTM(2), trainable=False)",
        ),
        *create_stacks(VECTOR, "Masking() | Dense(2)"),
        *restrict_version(
            3,
            *create_stacks(
                (7,),
                f"{MASKED} | GroupNormalization(2) | LSTM(2)",
                x="draw_tokens(7)",
            ),
        ),
        *create_stacks(
            (7,),
            f"{MASKED} | Dense(2)",
            f"{MASKED} | BatchNormalization() | LSTM(2)",
            f"{MASKED} | keras.Sequential([keras.Input((7, 4)), LSTM(2)])",
            x="draw_tokens(7)",
        ),
        *create_masked_graphs(
            "Flatten()(Add()([a, Dense(4)(a)]))",
            "LSTM(2)(Concatenate(axis=1)([a, a]))",
            "Flatten()(MultiHeadAttention(2, 2)(a, a))",
            "for _ in range(2):;     a = Conv1D(4, 2)(LayerNormalization()(a)); GRU(2)(a)",
        ),
    ),
]

MERGING = [
    *create_graphs(
        [SEQUENCE, SEQUENCE],
        "Multiply()([Add()([a, b, a]), Subtract()([a, Average()([a, b, b])])])",
        "Minimum()([Maximum()([a, b]), Conv1D(4, 1)(a), b])",
        "layers.concatenate([layers.add([a, b]), layers.multiply([a, b])], axis=1)",
        "Dense(2)(Flatten()(Concatenate(axis=-2)([Conv1D(4, 2)(a), b])))",
        "Dense(2)(Concatenate()([Conv1D(3, 1)(a), b]))",
        "Multiply()([Conv1D(4, 2)(a), GlobalAveragePooling1D()(b)])",
        "Dot((2, 2))([a, Conv1D(4, 2)(b)])",
        "layers.dot([a, b], axes=1, normalize=True)",
        "Attention()([a, Conv1D(4, 2)(b)])",
        "Attention()([a, b, Dense(4)(b)])",
        "MultiHeadAttention(2, 3)(a, b, use_causal_mask=True)",
        "MultiHeadAttention(num_heads=TWO, key_dim=3, dropout=0.1)(a, Dense(5)(b), key=b)",
        "shared = Dense(3); shared(a) - 2 * shared(b)[:, ::1]",
    ),
    *create_graphs([VECTOR, VECTOR], "Dot(-1, normalize=True)([a, b])"),
    *create_graphs([(6, 4), VECTOR], "Dot(1)([a, b])"),
    *create_graphs([(3, 3, 3)], "Conv2D(3, 1)(a) - CHANNEL_MEANS", "-Conv2D(3, 1)(a) / TWO"),
    *mark_unconverted(
        *create_graphs(
            [SEQUENCE, SEQUENCE],
            "Attention(use_scale=True)([a, b])",
            "Attention()([a, b], use_causal_mask=True)",
            "MultiHeadAttention(2, 3, value_dim=2)(a, b)",
            "Dropout(0.5)(a + b, training=True)",
        )
    ),
]

_INITIALIZERS = (
    '"glorot_uniform"', '"glorot_normal"', '"he_uniform"', '"he_normal"', '"lecun_uniform"',
    '"lecun_normal"', '"zeros"', '"ones"', '"orthogonal"', '"uniform"', '"normal"',
    '"truncated_normal"', '"variance_scaling"', "initializers.HeNormal(seed=1)",
    "initializers.Constant(HALF)", "initializers.Orthogonal(2.0)",
    "initializers.RandomUniform(0, HALF)", "initializers.RandomNormal(1.0, stddev=2.0)",
    "initializers.TruncatedNormal(stddev=HALF)",
    'initializers.VarianceScaling(2.0, "fan_out", "untruncated_normal")',
    'initializers.VarianceScaling(mode="fan_avg", distribution="uniform")',
)  # fmt: skip
DISTRIBUTIONS = [
    *create_distributions(
        "weights",
        (300,),
        *(f"Dense(60, kernel_initializer={code})" for code in _INITIALIZERS),
        'Dense(60, bias_initializer="ones") | BatchNormalization(gamma_initializer="zeros")',
        "PReLU() | LayerNormalization()",
        "Embedding(400, 40)",
        'Embedding(400, 40, embeddings_initializer="he_normal")',
        "Embedding(6, 6, embeddings_initializer=initializers.Constant(MATRIX))",
    ),
    *create_distributions(
        "weights",
        (5, 5, 200),
        'Conv2D(20, 3, kernel_initializer="he_normal")',
        "Conv2D(40, 3, groups=4)",
        'Conv2DTranspose(20, 3, kernel_initializer="he_uniform")',
        "DepthwiseConv2D(5, depth_multiplier=3)",
        'SeparableConv2D(50, 5, pointwise_initializer="he_normal")',
    ),
    *create_distributions(
        "weights",
        (2, 100),
        "LSTM(40)",
        'Bidirectional(GRU(40, kernel_initializer="he_normal"))',
        'SimpleRNN(80, recurrent_initializer="glorot_uniform")',
    ),
    *(
        case._replace(comparison="weights")
        for case in create_graphs([(2, 200)], "MultiHeadAttention(4, 16)(a, a)")
    ),
    *create_distributions(
        "noise",
        (8, 500),
        "Dropout(0.3)",
        "AlphaDropout(0.3)",
        "SpatialDropout1D(0.3)",
        "GaussianNoise(HALF)",
        "GaussianDropout(0.3)",
    ),
    *create_distributions("noise", (2, 2, 1000), "SpatialDropout2D(0.3)"),
    *create_distributions("noise", (2, 2, 2, 1000), "SpatialDropout3D(0.3)"),
    *mark_unconverted(
        *create_distributions(
            "weights",
            (6, 6),
            'Dense(6, kernel_initializer="identity")',
            'Dense(6, bias_initializer="he_uniform")',
            "Dense(6, kernel_initializer=initializers.Constant(MATRIX))",
            'DepthwiseConv1D(2, depthwise_initializer="he_normal")',
        )
    ),
]


def create_operations(module, *codes):
    """Return cases that apply functions of `module`, written as `@name`, to eager tensors."""
    operands = "a, b = tf.constant(draw_floats(3, 4)), tf.constant(draw_floats(3, 4, seed=1))"
    expressions = (code.replace("@", f"{module}.") for code in codes)
    return [Case(code, f"{operands}\nyield None, None\nyield {code}") for code in expressions]


_SHARED_OPERATIONS = (
    "[@abs(a), @exp(a), @sqrt(a * a), @square(a), @sin(a), @cos(a), @tanh(a), @sigmoid(a)]",
    "[@sign(a), @round(a), @ones_like(a), @zeros_like(a), @stop_gradient(a)]",
    "[@maximum(a, 0), @minimum(0.5, b), @equal(a, a), @not_equal(a, b), @greater(a, 0.0)]",
    "[@greater_equal(a, a), @less(a, b), @less_equal(a, b)]",
    '[@cast(a, "int32"), @cast(a > 0, "float32"), @reshape(a, (-1, 6)), @expand_dims(a, -1)]',
    "[@stack([a, b]), @stack([a, b], axis=-1), @squeeze(a[:, :1], 1), @shape(a)[1]]",
    "[@argmax(a), @argmax(a, axis=1)]",
)
_KERAS_OPERATIONS = (
    "[@mean(a), @mean(a, axis=-1), @sum(a, [1, 2]), @max(a), @min(a, 1, keepdims=True)]",
    "[@mean(a > 0), @mean(a, keepdims=True), @std(a), @std(a, axis=1), @clip(a, 0, HALF)]",
    "[@concatenate([a, b]), @concatenate([a, b], 1), @log(a * a), @softplus(a), @relu(a)]",
    "[@softmax(a), @softmax(a, axis=1), @clip(a, 0.0, 1e9)]",
)
OPERATIONS = [
    *create_operations(
        "tf",
        *_SHARED_OPERATIONS,
        "[@reduce_mean(a), @reduce_sum(a, 1), @reduce_max(a, [0, 1]), @reduce_min(a, None)]",
        "[@math.reduce_std(a, -1, True), @math.log1p(a * a), @math.rsqrt(a * a), @floor(a)]",
        "[@math.ceil(a), @pow(a, 2), @add(a, 1), @subtract(1.0, a), @multiply(a, b)]",
        "[@divide(a, b), @matmul(a[0], @reshape(b[0], [4, 3])), @clip_by_value(a, -1, 1)]",
        "[@concat([a, b], -1), @where(a > 0, a, 0.0), @nn.softmax(a), @nn.relu(a)]",
        "[@math.l2_normalize(a), @math.l2_normalize(a, axis=-1), @squeeze(a[:1, :1])]",
        "[@constant([1, 2], dtype=tf.float32), @convert_to_tensor(MATRIX), @cast(a, tf.int64)]",
    ),
    *create_operations(
        "K",
        *_SHARED_OPERATIONS,
        *_KERAS_OPERATIONS,
        "[@flatten(a), @pow(a, 2), @l2_normalize(a, 1), @epsilon(), @cast(a, @floatx())]",
        "[@expand_dims(a), @sqrt(a)]",
    ),
    *restrict_version(
        3,
        *create_operations(
            "keras.ops", *_SHARED_OPERATIONS, *_KERAS_OPERATIONS, "[@power(a, 2), @ceil(a)]"
        ),
    ),
    *mark_unconverted(
        *create_operations(
            "tf",
            "@matmul(a, b, transpose_b=True)",
            "@where(a > 0)",
            '@cast(a, "float16")',
            "K.relu(a, 0.1)",
        )
    ),
]
