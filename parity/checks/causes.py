"""The `Cause` of every finding that a check can report, and the source of the docs' tables."""

from functools import partial

from parity.checks.findings import Cause, StageName
from parity.report.findings import Verdict

CAUSES: list[Cause] = []


def find_cause(stage: StageName, name: str) -> Cause:
    """Return the `Cause` with `stage` and `name`, for the rule tables that store only names."""
    return next(cause for cause in CAUSES if (cause.stage, cause.name) == (stage, name))


def _define_cause(
    stage: StageName | None,
    name: str,
    message: str,
    fix: str,
    verdict: Verdict,
    is_script_only: bool = False,
    is_default: bool = False,
) -> Cause:
    CAUSES.append(Cause(stage, name, message, fix, verdict, is_script_only, is_default))
    return CAUSES[-1]


# A limit is something that the check cannot compare, and that need not be a fault of the port.
_difference = partial(_define_cause, verdict="different")
_limit = partial(_define_cause, verdict="inconclusive")
_default = partial(_difference, is_default=True)
_script_difference = partial(_difference, is_script_only=True)
_script_limit = partial(_limit, is_script_only=True)

# fmt: off
INITIALIZER = _difference(
    "initialization", "initializer",
    "The port's initial weights do not follow the distributions of Keras's initializers.",
    "Run this once, after building the model.",
)
CUSTOM_DISTRIBUTION = _difference(
    "initialization", "initializer",
    "The port's initial weights are distributed differently from those that Keras's custom "
    "initializer gave.",
    "Initialize them as Keras does, or copy them: parity.copy_weights(keras_model, {model}, x).",
)
LOADED_WEIGHTS = _difference(
    "initialization", "loaded-weights",
    "Keras starts from weights that were loaded or set, and the port starts from other weights.",
    "Start the port from Keras's weights: parity.copy_weights(keras_model, {model}, x).",
)
FLATTEN_ORDER = _difference(
    "initialization", "loaded-weights",
    "The port loads Keras's values in the wrong flatten order: one model has the channels last "
    "where it flattens or reshapes, and the other has them first.",
    "Run this permutation once, after loading the weights.",
)
WEIGHT_LAYOUT = _difference(
    "initialization", "loaded-weights",
    "The port loads Keras's values with their axes or their gates in the wrong order.",
    "Run this permutation once, after loading the weights.",
)
LEAKED_WEIGHTS = _script_difference(
    "initialization", "leaked-state",
    "The port starts this training from weights that it has trained before, and Keras does not.",
    "Build a new model for this training, or load a copy of the weights that Keras starts from.",
)
DISCARDED_WEIGHTS = _script_difference(
    "initialization", "continued-weights",
    "Keras continues from the weights of an earlier training, and the port starts from others.",
    "Continue with the model that the earlier training leaves.",
)
CUSTOM_INITIALIZER = _limit(
    "initialization", "own-initializer",
    "The check does not know the initializer of these Keras weights, and cannot tell it from "
    "their values.",
    "Start the port from Keras's weights: parity.copy_weights(keras_model, {model}, x).",
)
TRAINED_PORT = _limit(
    "initialization", "trained-port",
    "The port has already been trained, so its initial weights are gone.",
    "Check a newly built model and optimizer.",
)

LAYER_MISSING = _difference(
    "weights", "unpaired",
    "This Keras layer has weights, but none of the torch modules that ran corresponds to it.",
    "Add the layer to the port.",
)
LAYER_EXTRA = _difference(
    "weights", "unpaired",
    "This torch module has weights, but no Keras layer corresponds to it.",
    "Remove the module.",
)
SHAPE = _difference(
    "weights", "shape",
    "The module's weights have different shapes from the Keras layer's.",
    "Give the module the Keras layer's sizes.",
)
MISSING_BIAS = _difference(
    "weights", "missing-bias",
    "The Keras layer has a {role}, and the torch module has none.",
    "Build the module with its {role}.",
)
EXTRA_BIAS = _difference(
    "weights", "extra-bias",
    "The torch module has a {role}, and the Keras layer has none.",
    "Build the module without its {role}.",
)
RESET_AFTER = _difference(
    "weights", "reset-after",
    "This GRU has reset_after=False, and nn.GRU implements only reset_after=True.",
    "Train in Keras with reset_after=True.",
)
HARD_SIGMOID = _difference(
    "weights", "hard-sigmoid",
    "This layer's {option} is a hard sigmoid, which torch's recurrent modules do not offer.",
    "Use {code}.",
)
RECURRENT_ACTIVATION = _difference(
    "weights", "recurrent-activation",
    "This layer's {option} is {keras}, but torch's module uses {torch}.",
    "Use {code}.",
)
CUSTOM_CELL_ACTIVATION = _difference(
    "weights", "recurrent-activation",
    "This layer's {option} is {keras}, which neither torch's recurrent modules nor torch_side's "
    "offer.",
    "Train in Keras with {option}='{torch}', or write the cell by hand.",
)
OUTSIDE_THE_MODEL = _limit(
    "weights", "outside-the-model",
    "The torch model lacks these frozen Keras layers, yet the outputs agree. The port may keep "
    "them in another model.",
    "Pass one module that holds all the layers, such as nn.ModuleList([student, teacher]).",
)
UNSUPPORTED_LAYER = _limit(
    "weights", "unsupported-layer",
    "The check does not know how these Keras weights map to the port's, so it cannot copy them.",
    "Describe the mapping with parity.register_layer, or check the two models without these "
    "layers.",
)

ACTIVATION = _difference(
    "forward", "activation",
    "Keras applies {keras} here, and the port applies {torch}.",
    "Use {code}.",
)
ACTIVATION_MISSING = _difference(
    "forward", "activation",
    "Keras applies {keras} after {layer}, and the port has no activation there.",
    "Add {code} after it.",
)
ACTIVATION_EXTRA = _difference(
    "forward", "activation",
    "Keras has no activation here, and the port applies {torch}.",
    "Remove it.",
)
SOFTMAX_AXIS = _difference(
    "forward", "activation",
    "The port applies {function} over another axis than Keras does.",
    "Use dim={dim}.",
)
PADDING = _difference(
    "forward", "padding",
    "Keras's padding={keras} {effect}. The port has padding={torch}.",
    "Build it with {code}.",
)
_OPTION = "The {option} is {keras} in Keras and {torch} in the port."
_BUILD_WITH = "Build it with {option}={keras}."
STRIDE = _difference("forward", "stride", _OPTION, _BUILD_WITH)
DILATION = _difference("forward", "dilation", _OPTION, _BUILD_WITH)
HEADS = _difference("forward", "heads", _OPTION, _BUILD_WITH)
LAYER_OPTION = _difference("forward", "layer-option", _OPTION, _BUILD_WITH)
NORMALIZATION_EPSILON = _difference(
    "forward", "normalization-epsilon",
    "The normalization's epsilon is {keras} in Keras and {torch} in the port.",
    _BUILD_WITH,
)
FROZEN_NORMALIZATION = _difference(
    "forward", "frozen-normalization",
    "In training, Keras normalizes with this layer's moving statistics, as it does when the layer "
    "is frozen. The port uses each batch's statistics.",
    "Call eval() on this module after each {step_model}.train().",
)
EVALUATION_MODE = _difference(
    "forward", "evaluation-mode",
    "In training, Keras normalizes with each batch's statistics here, and the port with the "
    "running statistics.",
    "Call {step_model}.train() at the start of {train_step}, and do not call eval() on a module "
    "after that.",
)
BATCH_FIRST = _difference(
    "forward", "batch-first",
    "The module treats the batch axis as the time axis.",
    "Build it with batch_first={keras}.",
)
POOLING_KIND = _difference(
    "forward", "pooling-kind",
    "Keras pools with {keras} here, and the port with {torch}.",
    "Use {code}.",
)
POOLING_PADDING = _difference(
    "forward", "pooling-padding",
    "The port's pooling uses different windows or different padding from Keras's.",
    "Use {code}.",
)
UPSAMPLING = _difference(
    "forward", "upsampling",
    "The port's upsampling gives a different output from Keras's for the same input.",
    "Use {code}.",
)
INTERPOLATION = _difference(
    "forward", "upsampling",
    "Keras upsamples by {size} with interpolation={keras}, which F.interpolate does not reproduce.",
    "Use interpolation='bilinear' in Keras, and mode='bilinear' in the port.",
)
TIME_STEP = _difference(
    "forward", "time-step",
    "Keras passes on the recurrent layer's last state, and the port passes on {torch}.",
    "Take the state h that the module returns, and pass on {code}.",
)
ATTENTION_SCALE = _difference(
    "forward", "attention-scale",
    "The port's attention scores are {factor} times Keras's.",
    "Divide them by {factor}. MultiHeadAttention scales by 1 / sqrt(key_dim).",
)
LOST_MASK = _difference(
    "forward", "lost-mask",
    "Keras skips the masked time steps here, and the port does not skip them in the same way.",
    "Pass mask= to a recurrent module of torch_side, pass key_padding_mask, or leave those steps "
    "out of the mean.",
)
INPUT_SCALING = _difference(
    "forward", "input-scaling",
    "The port scales its input differently from Keras.",
    "To match Keras, this layer's input must be x * {factor} + {shift}.",
)
SCALE = _difference(
    "forward", "scale",
    "The port's values are {factor} times Keras's here.",
    "Divide them by {factor}.",
)
DROPOUT_RATE = _difference(
    "forward", "dropout-rate",
    "The dropout rate is {keras} in Keras and {torch} in the port.",
    "Set it to {keras}.",
)
DROPOUT_KIND = _difference(
    "forward", "dropout-kind",
    "Keras {effect} here, and the port's {torch} is a different kind of dropout.",
    "Use {code}.",
)
DROPOUT_PLACEMENT = _difference(
    "forward", "dropout-placement",
    "The port applies this dropout at a different place in the model than Keras does.",
    "Move it to where Keras has it: {where}.",
)
DROPOUT_MISSING = _difference(
    "forward", "dropout-missing",
    "In training, Keras {effect} here, and the port does not.",
    "Put {code} where Keras has it: {where}.",
)
RECURRENT_DROPOUT = _difference(
    "forward", "dropout-missing",
    "Keras has {option}={keras} in this layer, which torch's recurrent modules do not offer.",
    "Use {code}.",
)
RECURRENT_RATE = _difference("forward", "dropout-rate", _OPTION, _BUILD_WITH)
RECURRENT_EVALUATION_MODE = _difference(
    "forward", "dropout-missing",
    "In training, this recurrent module is in evaluation mode, so it applies no dropout.",
    EVALUATION_MODE.fix,
)
DROPOUT_EXTRA = _difference(
    "forward", "dropout-extra",
    "The port has a dropout that Keras does not have.",
    "Remove it.",
)
NOISE_MISSING = _difference(
    "forward", "noise-missing",
    "Keras draws random numbers here, and the port does not.",
    "Draw them in the port too.",
)
NOISE_EXTRA = _difference(
    "forward", "noise-extra",
    "The port draws random numbers here, and Keras does not.",
    "Remove the random operation.",
)
FIXED_SEED = _difference(
    "forward", "fixed-seed",
    "{repeating} draws the same random numbers again and again here, while {other} draws new "
    "ones.",
    "Set the seed only once, before the training.",
)
AUGMENTATION = _difference(
    "forward", "augmentation",
    "Keras and the port both augment the batch at random, but the results have different "
    "distributions.",
    "Give the port Keras's transformations and ranges, with new random values for each sample.",
)
LAYER_UNKNOWN = _difference(
    "forward", "unknown",
    "The module and its Keras layer give different outputs for the same input.",
    "Compare the two layers' options, and any mask that Keras passes to this one.",
)
FORWARD_UNKNOWN = _difference(
    "forward", "unknown",
    "The values first differ in the operations between two layers with weights.",
    "Compare the models there: pooling, scaling, noise, reshaping, indexing, skip connections.",
)
AUGMENTATION_UNSEEN = _limit(
    "forward", "augmentation-unseen",
    "The Keras model augments its input, and the port's training step does not. The port's data "
    "loader may do it, where the check cannot see it.",
    "For the check, do the augmentation in {train_step}.",
)
RANDOMNESS = _limit(
    "forward", "randomness",
    "The check cannot give the port the random numbers that Keras drew here, so it cannot compare "
    "the results.",
    "Use torch's dropouts, rand, randn or bernoulli, with the same shapes as in Keras.",
)
PREPROCESSING = _limit(
    "forward", "preprocessing",
    "The Keras model applies {layers} to its input, and {train_step} does not. The port's data "
    "pipeline may do it, where the check cannot see it.",
    "If it does, accept this finding. Everything else was checked on batches that were "
    "preprocessed in that way.",
)
PAIRED_BY_SHAPE = _limit(
    "forward", "paired-by-shape",
    "The values differ, but some weights were matched to Keras's only by their shapes, so the "
    "match may be wrong.",
    "Compare the models there. If the port arranges those weights differently, describe how with "
    "parity.register_layer.",
)
PIXEL_SHUFFLE = _limit(
    "forward", "pixel-shuffle",
    "The values differ after a pixel shuffle. TensorFlow orders its channels differently from "
    "torch, which may be the only reason.",
    "For the check, use Keras's order: x.unflatten(1, (r * r, -1)).transpose(1, 2).flatten(1, 2) "
    "before pixel_shuffle.",
)
SEVERAL_PASSES = _limit(
    "forward", "several-passes",
    "{Train_step} splits the batch over several passes, so the check cannot compare the models "
    "layer by layer.",
    "For the check, run the whole batch in one forward and one backward pass.",
)
AMBIGUOUS_PAIRING = _limit(
    "forward", "ambiguous-pairing",
    "Several layers have the same shapes and inputs, and the check could not tell which module "
    "belongs to which.",
    "Pair them yourself, with mapping={{'keras layer': 'torch module'}}.",
)

SOFTMAX_TWICE = _difference(
    "loss", "softmax-twice",
    "Softmax is applied twice: once by the port, and again inside cross_entropy.",
    "Remove the softmax, and pass the logits to cross_entropy.",
)
SIGMOID_TWICE = _difference(
    "loss", "sigmoid-twice",
    "The sigmoid is applied twice: once by the port, and again inside the loss.",
    "Remove the sigmoid, and pass the logits to binary_cross_entropy_with_logits.",
)
BROADCAST = _difference(
    "loss", "broadcast",
    "The outputs have shape (N, 1) and the targets (N,), or the reverse. They broadcast, so every "
    "output is compared with every target.",
    "Give both the same shape: criterion({step_model}(x).view_as(y), y).",
)
SUM_FOR_MEAN = _difference(
    "loss", "sum-for-mean",
    "The port's loss is a sum where Keras takes the mean, so it is {factor} times as large.",
    "Use reduction='mean', or .mean() in place of .sum().",
)
LABEL_SMOOTHING = _difference(
    "loss", "label-smoothing",
    "The label smoothing is {keras} in Keras and {torch} in the port.",
    "Pass label_smoothing={keras} to the loss.",
)
OTHER_LOSS = _difference(
    "loss", "other-loss",
    "Keras's loss equals {keras}, and the port's equals {torch}.",
    "Use {keras}.",
)
SAMPLE_WEIGHTS = _difference(
    "loss", "sample-weights",
    "Keras applies sample weights or class weights to the loss, and the port does not.",
    "Use (losses * weights).mean(), with reduction='none' for the losses.",
)
WEIGHTED_MEAN = _difference(
    "loss", "weighted-mean",
    "The port divides the weighted loss by the sum of the weights, and Keras divides it by the "
    "number of samples.",
    "Use (losses * weights).mean(), with reduction='none' for the losses.",
)
POS_WEIGHT = _difference(
    "loss", "pos-weight",
    "The port's class weights have Keras's ratio, but give class 0 a weight of 1, as pos_weight "
    "does. That scales the whole loss.",
    "Use (losses * weights).mean(), with reduction='none' for the losses and each sample's class "
    "weight from Keras. Keras's val_loss has no class weights.",
)
LOSS_WEIGHTS = _difference(
    "loss", "loss-weights",
    "Keras applies loss_weights to the losses of its outputs, and the port just adds them up.",
    "Multiply the losses by {weights}.",
)
MISSING_REGULARIZER = _difference(
    "loss", "missing-regularizer",
    "Keras adds its regularizers' terms to the loss, and the port does not.",
    "Add these terms to the loss, in training and in validation.",
)
REGULARIZER_SCALE = _difference(
    "loss", "regularizer-scale",
    "The regularization term in the port's loss is {factor} times Keras's.",
    "Add exactly these terms to the loss, in training and in validation.",
)
LOSS_UNKNOWN = _difference(
    "loss", "unknown",
    "The loss differs although the model's outputs are the same.",
    "Compare the loss function, its options, and the shape and encoding of its targets.",
)
MICROBATCH_LOSS = _script_difference(
    "loss", "accumulated-loss",
    "The losses of the {count} accumulated batches do not add up to Keras's loss of their samples.",
    "Multiply each batch's mean loss by its share of the update's samples, also in a shorter last "
    "group. If it is, compare the loss function and its options.",
)

MISSING_ZERO_GRAD = _difference(
    "gradients", "missing-zero-grad",
    "The gradients are not cleared after an update, so they add up from step to step.",
    "Call {step_optimizer}.zero_grad() in {train_step}, after {step_optimizer}.step().",
)
GRADIENT_SCALE = _difference(
    "gradients", "gradient-scale",
    "The optimizer gets {factor} times Keras's gradients.",
    "Divide the loss by {factor} before calling backward().",
)
SCALER_MISUSE = _script_difference(
    "gradients", "grad-scaler",
    "The gradients have another scale than Keras's, because a call of the GradScaler is missing or "
    "comes too late.",
    "Call scaler.scale(loss).backward(). Then call scaler.unscale_({step_optimizer}) before any "
    "clipping, scaler.step({step_optimizer}) and scaler.update().",
)
NO_GRADIENT = _difference(
    "gradients", "not-trained",
    "Keras trains these weights, and the port's backward pass does not reach them.",
    "Remove the detach(), .data or no_grad() between them and the loss.",
)
PADDING_INDEX = _difference(
    "gradients", "padding-idx",
    "With padding_idx={torch}, the port never trains that token's vector. Keras trains it.",
    "Build it with padding_idx=None.",
)
FREQUENCY_SCALING = _difference(
    "gradients", "scale-grad-by-freq",
    "The port divides each token's gradient by its count in the batch, and Keras does not.",
    "Build it with scale_grad_by_freq=False.",
)
GRADIENTS_UNKNOWN = _difference(
    "gradients", "unknown",
    "The loss agrees, but the gradients of {count} do not.",
    "Look for detach(), no_grad(), or a term that has a gradient in only one of the two "
    "frameworks.",
)
PENALTY_IN_UPDATE = _limit(
    "gradients", "penalty-in-update",
    "The port adds the regularizers' gradients after backward(). That agrees with Keras in the "
    "first step, but the check cannot compare the later ones.",
    "For the check, add these terms to the loss, in place of using weight_decay or changing "
    ".grad.",
)
CHECKPOINTING = _limit(
    "gradients", "checkpointing",
    "The port draws its random numbers again in the backward pass, where the check cannot give it "
    "Keras's numbers.",
    "For the check, switch activation checkpointing off.",
)

NO_UPDATE = _difference(
    "update", "no-update",
    "{Train_step} does not call {call}.",
    "Make {train_step} do one whole update, including {call}.",
)
ACCUMULATION = _difference(
    "update", "accumulation",
    "Keras updates the weights once in {keras}, and the port updates them {torch}.",
    "Call backward() on loss / {steps}, and step() and zero_grad() once in {keras}.",
)
_USE_TORCH_SIDE = "Use the optimizer that follows Keras's equations."
OPTIMIZER = _difference(
    "update", "optimizer",
    "Keras trains with {keras}, and the port with {torch}.",
    _USE_TORCH_SIDE,
)
_SET_IT = "Set {port_option} to {keras}."
LEARNING_RATE = _difference(
    "update", "learning-rate",
    "The learning rate is {keras} in Keras and {torch} in the port.",
    _SET_IT,
)
OPTIMIZER_OPTION = _difference(
    "update", "{option}",
    "The optimizer's option {option} is {keras} in Keras and {torch} in the port.",
    _SET_IT,
)
EPSILON_PLACEMENT = _default(
    "update", "epsilon-placement",
    "The optimizers' equations differ: {difference}.",
    _USE_TORCH_SIDE,
)
MOMENTUM_FORM = _default(
    "update", "momentum-form",
    "The optimizers' equations differ once the learning rate changes: {difference}.",
    _USE_TORCH_SIDE,
)
EQUATION = _default(
    "update", "equation", "The optimizers' equations differ: {difference}.", _USE_TORCH_SIDE
)
L2_FOR_DECOUPLED_DECAY = _difference(
    "update", "l2-for-decoupled-decay",
    "The port's weight_decay adds an L2 term to the gradient. Keras's is decoupled: it shrinks "
    "the weights directly.",
    _USE_TORCH_SIDE,
)
DECAY_EXCLUSION = _difference(
    "update", "decay-exclusion",
    "Keras's optimizer excludes these weights from weight decay, and the port decays them.",
    "Put them in a parameter group without weight decay.",
)
SCHEDULE = _difference(
    "update", "schedule",
    "The port's learning rate drifts apart from Keras's during the training.",
    "Give the port Keras's schedule, and step it in {train_step} after {step_optimizer}.step().",
)
MISSING_CLIPPING = _difference(
    "update", "missing-clipping",
    "Keras clips the gradients ({code}), and the port does not.",
    "Pass {code} to a torch_side optimizer.",
)
CLIPPING = _difference(
    "update", "clipping",
    "The port clips the gradients differently from Keras, which has {code}.",
    "Pass {code} to a torch_side optimizer, and remove any other clipping.",
)
CLIPPING_EXTRA = _difference(
    "update", "clipping",
    "The port clips or changes the gradients before optimizer.step(), and Keras does not.",
    "Leave the gradients as they are.",
)
SPARSE_GRADIENT = _default(
    "update", "sparse-gradient",
    "Where a token occurs several times in a batch, Keras {keras}, and the port {torch}.",
    "Run this after building the model, and do not clip or coalesce the gradients elsewhere.",
)
EMBEDDING_LOOKUPS = _difference(
    "update", "embedding-lookups",
    "Keras {keras} of a token, and the port's sparse gradient has other occurrences. torch merges "
    "some of them if an embedding is called twice in a step.",
    "Call each embedding once, on the concatenated tokens, and expand the tokens over the batch "
    "only if Keras does.",
)
UNCOMPARED_TOKENS = _limit(
    "update", "uncompared-tokens",
    "Where a token occurs several times in a batch, Keras {keras}, and the port {torch}. The "
    "compared steps do not show whether that changes the training.",
    "Run this after building the model, and do not clip or coalesce the gradients elsewhere.",
)
CONSTRAINT = _difference(
    "update", "constraint",
    "Keras applies a constraint to this weight, and the port does not.",
    "Apply the same constraint after {step_optimizer}.step().",
)
SECOND_BIAS = _default(
    "update", "second-bias",
    "torch's recurrent module trains two biases where Keras has one, so their sum moves twice as "
    "fast.",
    "Set the second bias to zero and freeze it.",
)
NOT_TRAINED = _difference(
    "update", "not-trained",
    "Keras trains these weights, and the port does not.",
    "Pass all parameters to the optimizer, and look for requires_grad=False.",
)
FROZEN_IN_KERAS = _difference(
    "update", "frozen-in-keras",
    "The port trains these weights, and Keras does not.",
    "Freeze them.",
)
EMA = _difference(
    "update", "ema",
    "Keras keeps a moving average of the weights (use_ema), and ends the training with it. The "
    "port keeps no average that matches it.",
    "Create this average, call ema.update_parameters({step_model}) after each "
    "{step_optimizer}.step(), and copy its parameters into the model when training ends.",
)
UPDATE_UNKNOWN = _difference(
    "update", "unknown",
    "The update differs although the weights and the gradients are the same.",
    "Compare the optimizers' equations and options, and look for code that changes the weights.",
)
STARTING_RATE = _limit(
    "update", "starting-rate",
    "The first epoch's learning rate is {keras} in Keras and {torch} in the port. The port's "
    "epoch loop, or an earlier fit of the Keras model, may explain that.",
    "Compile the Keras model again, and build the port's optimizer with the first epoch's "
    "learning rate.",
)
CALLBACK = _limit(
    "update", "callback",
    "The callback {callback} changes {what}, and {port_does_not}.",
    "For the check, do the same in {train_step} or {validate}, or leave the callback out.",
)
CUSTOM_UPDATE = _limit(
    "update", "own-update",
    "{Train_step} changes the weights without calling step() on the optimizer that was passed.",
    "Pass the optimizer that it uses. Wrap a hand-written update in a torch.optim.Optimizer.",
)
CUSTOM_TRAIN_STEP = _limit(
    "update", "train-step",
    "The Keras model's train_step does not make exactly one update with its compiled optimizer.",
    "Check each of its updates separately, with a model that makes only that update.",
)
RECORDING = _limit(
    "update", "recording",
    "The recording does not hold enough of the training: {reason}.",
    "Use check_port, or record again with this release of stop-parity and fewer steps.",
)
OLD_RECORDING = _limit(
    "update", "old-recording",
    "An earlier release made this recording, and summed the gradients of a repeated token in "
    "{what}. Keras itself does not, so its training differs from the recorded one.",
    "Record it again with this release of stop-parity.",
)

BATCHNORM_MOMENTUM = _difference(
    "statistics", "batchnorm-momentum",
    "Each batch has a weight of {keras} in Keras's running statistics, and of {torch} in the "
    "port's. nn.BatchNorm's momentum is 1 minus Keras's momentum.",
    "Build it with momentum={momentum}.",
)
BATCHNORM_VARIANCE = _default(
    "statistics", "batchnorm-variance",
    "Keras updates the running variance with each batch's {keras} variance here, and the port "
    "with the {torch} one.",
    "Use this module, which does what your Keras release does. It has Keras's momentum and "
    "epsilon too, so this layer needs no other fix.",
)
STATISTICS_UNKNOWN = _difference(
    "statistics", "unknown",
    "The running mean or variance changes differently although the batch is the same.",
    "Compare how they are updated, and check that the module runs only once in each step.",
)

MISSING_EVAL = _difference(
    "validation", "missing-eval",
    "The port validates in training mode, so dropout is on or batch normalization uses each "
    "batch's statistics.",
    "Call {step_model}.eval() at the start of {validate}.",
)
ALWAYS_TRAINING = _difference(
    "validation", "missing-eval",
    "Dropout, noise or batch statistics are in use during validation, even after model.eval().",
    "Pass training=self.training to functional dropout, and do not call train() in {validate}.",
)
MISSING_TRAIN = _difference(
    "validation", "missing-train",
    "After the first validation, the model stays in evaluation mode while it trains.",
    "Call {step_model}.train() at the start of {train_step}.",
)
_WEIGH = "Weigh each batch by its size: mean.update(value, weight=len(x)), with torch_side.Mean()."
MEAN_OF_BATCH_MEANS = _difference(
    "validation", "mean-of-batch-means",
    "{metric} is a mean of batch means, so the short last batch counts too much.",
    _WEIGH,
)
LAST_BATCH_ONLY = _difference(
    "validation", "last-batch-only",
    "{metric} is computed from the last batch only.",
    _WEIGH,
)
VALIDATION_REGULARIZER = _difference(
    "validation", "missing-regularizer",
    "Keras adds its regularizers' terms to val_loss, and the port does not.",
    "Add these terms in {validate} too.",
)
PERCENT = _difference(
    "validation", "percent",
    "{metric} is a percentage in the port, and a fraction in Keras.",
    "Do not multiply it by 100.",
)
CHANGES_WEIGHTS = _difference(
    "validation", "changes-weights",
    "{Validate} changes the model's weights, and Keras's validation does not.",
    "Leave the weights as they are in {validate}.",
)
METRIC = _difference(
    "validation", "metric",
    "The port computes {metric} differently from Keras. The model's outputs are the same.",
    "Compare its thresholds, its sample weights, and whether it sums over all batches before it"
    " divides.",
)
AUC = _difference(
    "validation", "auc",
    "The port's {metric} is not Keras's. Keras approximates the area at a fixed set of "
    "thresholds, whereas scikit-learn and torchmetrics compute it exactly.",
    "Create this object at the start of each validation. Call auc.update(labels, probabilities) "
    "for each batch, and use auc.result().",
)
VALIDATION_UNKNOWN = _difference(
    "validation", "unknown",
    "{metric} differs although the weights and the batches are the same.",
    "Compare how {validate} computes it. It must use only the batches that it is given.",
)

ROUNDING = _difference(
    "stopping", "rounding",
    "Keras's and the port's curves agree within rounding, but a near tie makes early stopping "
    "decide differently on each.",
    "There is nothing to fix in the port.",
    verdict="rounding",
)
CUSTOM_STOPPER = _limit(
    "stopping", "callback",
    "The callback {callback} changes {what}, and the check cannot see whether the port's epoch "
    "loop does the same.",
    "Leave the callback out of this check, or use keras.callbacks.EarlyStopping in its place.",
)

_DATA_RUNS_OUT = (
    "With this steps_per_epoch, Keras's data runs out in some epochs, which then have fewer steps."
)
_REMOVE_STEPS = "Remove steps_per_epoch from fit, and train the port on all batches in each epoch."
UNEVEN_EPOCHS = _limit(
    "data", "uneven-epochs",
    f"{_DATA_RUNS_OUT} The check cannot confirm that the port's epochs match them.",
    _REMOVE_STEPS,
)
OPTIMIZER_STATE = _limit(
    "update", "optimizer-state",
    "Keras continues with the moments and the step count of a loaded or already used {what}. The "
    "check compares only from a new optimizer state.",
    "Compile the Keras model with a new optimizer before this training.",
)
NEW_OPTIMIZER = _difference(
    "update", "optimizer-state",
    "Keras continues with the moments of a loaded or already used {what}, and the port starts "
    "with a new optimizer.",
    "Compile the Keras model with a new optimizer before this training, or carry the optimizer's "
    "state over in the port too.",
)
LEAKED_OPTIMIZER = _script_difference(
    "update", "leaked-state",
    "The port's optimizer still has the state of an earlier training, and Keras's is new.",
    "Create a new optimizer for this training.",
)
NOT_COMPARED = _limit(
    None, "not-compared",
    "Because of a finding that you accepted, this stage could not be compared: {reason}.",
    "Fix that finding, or accept this stage too.",
)

# Only `parity check` can report the following causes, since only it sees the script's loop.
SAMPLES = _script_difference(
    "data", "samples",
    "The port's {part} samples are not Keras's.",
    "Load and prepare the same samples as the Keras script, and use each once in an epoch.",
)
SPLIT = _script_difference(
    "data", "split",
    "The two scripts split the samples differently into training and validation.",
    "Split as the Keras script does. Its validation_split takes the last rows, before shuffling.",
)
LEAK = _script_difference(
    "data", "leak",
    "The port validates on samples that it also trains on.",
    "Keep the validation samples out of the training, as Keras does.",
)
SCALING = _script_difference(
    "data", "scaling",
    "The port's {part} inputs are Keras's samples, but scaled differently.",
    "Scale them as the Keras script does, with statistics from the same samples.",
)
LABELS = _script_difference(
    "data", "labels",
    "The port's {part} samples have other targets than in Keras.",
    "Give each sample its own target, scaled or numbered as in the Keras script.",
)
MISSING_SHUFFLE = _script_difference(
    "data", "shuffle",
    "Keras shuffles the samples anew for each epoch, and the port does not.",
    "Pass shuffle=True to the DataLoader, or draw a new permutation in each epoch. Seed only once.",
)
EXTRA_SHUFFLE = _script_difference(
    "data", "shuffle",
    "Keras takes the samples in one fixed order, and the port in another.",
    "Take them in Keras's order, with shuffle=False.",
)
MIXING = _script_difference(
    "data", "shuffle",
    "Both shuffle, but {how}.",
    "Shuffle the samples as Keras's pipeline does.",
)
CHANGES = _script_difference(
    "data", "changes",
    "The port's data changes in epoch {epoch}: {what}.",
    "Train on the same samples in every epoch.",
)
MAY_CHANGE = _script_limit(
    "data", "may-change",
    "The port's data changes in epoch {epoch}: {what}. Keras's may too, as we saw only the "
    "start of its generator.",
    "Compare the two by eye, and accept this finding.",
)
BATCH_SIZE = _script_difference(
    "data", "batch-size",
    "A batch has {keras} samples in Keras, and {torch} in the port.",
    "Use batch_size={keras}.",
)
DROP_LAST = _script_difference(
    "data", "drop-last",
    "{keeping} trains on the short last batch, and {dropping} leaves it out.",
    "Use drop_last={drop_last}.",
)
EPOCH_SIZE = _script_difference(
    "data", "steps-per-epoch",
    "An epoch has {keras} samples in Keras, and {torch} in the port.",
    "End each epoch after {steps} steps.",
)
LONGER_EPOCHS = _script_difference(
    "data", "uneven-epochs",
    f"{_DATA_RUNS_OUT} The port makes more steps in them.",
    _REMOVE_STEPS,
)
RESUMED_PASS = _script_difference(
    "data", "steps-per-epoch",
    "Keras takes its batches in a fixed order, and each epoch continues where the last one ended. "
    "The port takes other batches.",
    "Take the batches from one iterator that repeats the data, and is created before the first "
    "epoch.",
)
EXTRA_AUGMENTATION = _script_difference(
    "data", "augmentation",
    "The port's training samples change from epoch to epoch, and Keras's do not.",
    "Remove the random transforms.",
)
MISSING_AUGMENTATION = _script_difference(
    "data", "augmentation",
    "Keras's training samples change from epoch to epoch, and the port's do not.",
    "Give the port Keras's random transforms.",
)
VALIDATION_AUGMENTATION = _script_difference(
    "data", "validation-augmentation",
    "Only {side} changes the validation samples at random.",
    "Validate the port {preposition} the random transforms.",
)
AUGMENTATION_RANGE = _script_difference(
    "data", "augmentation",
    "The random transforms of the {part} samples differ in: {what}.",
    "Give the port's random transforms Keras's ranges, after the resize.",
)
AUGMENTATION_FILL = _script_difference(
    "data", "augmentation-fill",
    "Where a random transform leaves the image, Keras fills in {keras}, and the port {torch}.",
    "Fill the borders as Keras does, after the resize.",
)
AUGMENTATION_DISTRIBUTION = _script_difference(
    "data", "augmentation-distribution",
    "The random transforms of the {part} samples have Keras's ranges, but other distributions.",
    "No argument of torchvision's transforms sets these. If the difference is harmless, accept "
    "this finding.",
)
RESIZE = _script_difference(
    "data", "resize",
    "Keras resizes the images with {keras} interpolation, and the port with {torch}.",
    "Resize as Keras does. The rest was checked on images that were resized as in the port.",
)
IMAGE_DECODING = _script_difference(
    "data", "image-decoding",
    "TensorFlow and Pillow decode the image files to different pixel values.",
    "Convert the files to RGB PNG files, or accept this finding. The rest was checked on Pillow's "
    "values.",
)
AUGMENTED = _script_limit(
    "data", "augmented",
    "Both scripts change their training samples at random, and we cannot compare how.",
    "Compare the transforms by eye, and accept this finding. The rest was checked on the port's "
    "batches.",
)
LAYOUT = _script_limit(
    "data", "layout",
    "We cannot tell whether the samples are the same: {reason}.",
    "Compare the data by eye, and accept this finding. The rest was checked on the port's batches.",
)
UNSUPPORTED_SCRIPT = _script_limit(
    None, "script-shape",
    "We cannot follow {script}: {reason}.",
    "Pass its model, its step and its validation to parity.check_port, one training at a time.",
)
FIT_ARGUMENT = _script_limit(
    "data", "fit-argument",
    "The Keras script passes {what} to fit, and the check cannot reproduce its effect.",
    "Remove {what} from the call. If it does not change the training, accept this finding.",
)
EARLIER_FIT = _script_limit(
    "update", "earlier-fit",
    "The check cuts the earlier calls of fit to one step, and they may change {what} for this one.",
    "Move the earlier calls to a separate script that saves the weights, and load those in both "
    "scripts.",
)
UNPAIRED_TRAINING = _script_limit(
    "data", "training-count",
    "This training has no counterpart: {other} has only {count}.",
    "Port each call of fit as one training, or choose a pair with --fit N --torch-training N.",
)
UNREACHED_TRAINING = _script_limit(
    "data", "training-count",
    "The check did not reach this training: {reason}.",
    "Check the earlier trainings with --fit N, and this one from a script of its own.",
)
BATCH_HOOKS = _script_limit(
    "update", "batch-hooks",
    "The training is too long to run the batch hooks of {what} in every step, and they may start "
    "to act late.",
    "Pass --full. If the hooks only log, accept this finding.",
)
BLOCKED = _script_limit(
    "update", "blocked",
    "The check blocked {operation}, and the script may need it to train or to choose its weights.",
    "Run the script once to cache its downloads, and load them before the first step. Give "
    "programs relative paths. Let nothing but logging depend on an upload.",
)
TIMEOUT = _script_limit(
    "update", "timeout",
    "{script} {activity} for {seconds} seconds without progress.",
    "If it waits for a person or a service, switch that off. If it is slow, raise --timeout.",
)
FAILS_UNDER_CHECK = _script_limit(
    "update", "fails-under-check",
    "{script} runs by itself, but fails under the check's instrumentation. The fault is ours.",
    "Leave that line out for the check, or use parity.check_port.",
)
INTERNAL_ERROR = _script_limit(
    "update", "internal-error",
    "The check failed with an internal error. The fault is ours, not that of your scripts.",
    "Report it with this traceback. Until it is fixed, use parity.check_port.",
)
CUSTOM_LOOP = _script_limit(
    "update", "custom-loop",
    "{script} trains in its own loop, with {feature}. The check's reference is a call of fit, "
    "with its callbacks, so it cannot compare this training.",
    "Train with model.compile and model.fit. A subclass of Model can keep the custom step.",
)
NOTEBOOK_FEATURE = _script_limit(
    "update", "notebook-feature",
    "The check cannot run {feature}.",
    "Replace that line with Python code that runs on this machine, or remove it.",
)
UNCONVERTED = _script_limit(
    "update", "unconverted",
    "The port has this statement only as a comment, because {reason}.",
    "Write it by hand in place of its `raise NotImplementedError`, and run parity check.",
)
PORT_FAILS = _script_limit(
    "update", "port-fails",
    "The check of the converted script ended with an error. The fault is ours, not the original's.",
    "Correct that line of the port by hand, and run parity check.",
)

SCRIPT_SCHEDULE = _script_difference(
    "update", "schedule",
    "The two learning rates move apart as training goes on.",
    "Give the port Keras's schedule, and step it as often as Keras does.",
)
PLATEAU = _script_difference(
    "update", "plateau",
    "When the metric stalls, the port changes its learning rate differently from Keras.",
    "Use this scheduler. After each epoch, call `{scheduler}.step({{'{metric}': value}})`.",
)
OTHER_PLATEAU = _script_difference(
    "update", "plateau",
    "When the metric stalls, the two learning rates move apart.",
    "Change the rate only as Keras's callbacks do.",
)
BETWEEN_EPOCHS = _script_difference(
    "update", "between-epochs",
    "{side} changes the weights between two epochs, and {other} does not.",
    "Start each epoch from the weights that Keras starts it from.",
)
PYTHON_VALUES = _script_limit(
    None, "python-values",
    "The step differs, but it computes with Python numbers taken from tensors, which we cannot "
    "repeat on other weights.",
    "For the check, keep them tensors, as torch.nn.utils.clip_grad_norm_ does.",
)
BEYOND_LOCKSTEP = _script_limit(
    None, "not-followed",
    "{what}, which lies beyond what the check followed step by step.",
    "Pass --full.",
)
UNCOMPARED_BATCHES = _script_limit(
    None, "uncompared-batches",
    "The compared batches lack a class, a sample weight or a batch size that the data has.",
    "Pass --full, or check on a subset of the data that has them all.",
)

NO_VALIDATION = _script_difference(
    "validation", "no-validation",
    "Keras's callbacks watch {metric}, and the port does not validate.",
    "Validate after each epoch.",
)
FREQUENCY = _script_difference(
    "validation", "frequency",
    "The port does not validate after the same epochs as Keras.",
    "Validate when Keras does. Its validation_freq counts the epochs from 1.",
)
MONITOR = _script_difference(
    "validation", "monitor",
    "Keras stops by {keras}, and the port by {torch}.",
    "Stop by {keras}.",
)
DIVISOR = _script_difference(
    "validation", "divisor",
    "The port acts on {factor} times {metric}.",
    "Weigh each batch's mean by its size, and divide the sum by the number of samples.",
)
OTHER_METRIC_VALUE = _script_difference(
    "validation", "unknown",
    "From the same weights and samples, the number that the port acts on is not Keras's {metric}.",
    "Compare how it is computed, and on which samples.",
)
METRIC_NOT_FOUND = _script_limit(
    "validation", "number-not-found",
    "We did not find {metric} among the port's numbers, in every epoch. A library may compute it, "
    "or round it differently.",
    "Test the validation with parity.check_port, and the stopper with parity.check_stopper.",
)

EPOCH_LIMIT = _script_difference(
    "stopping", "epoch-limit",
    "While the metric improves, Keras trains for {keras} epochs, and the port for {torch}.",
    "Train for at most {keras} epochs.",
)
EXTRA_STOPPER = _script_difference(
    "stopping", "extra-stopper",
    "The port stops early, and Keras has no EarlyStopping.",
    "Train for all {epochs} epochs.",
)
PATIENCE = _script_difference(
    "stopping", "patience",
    "The patience is {keras} in Keras and {torch} in the port.",
    "Set it to {keras}.",
)
MIN_DELTA = _script_difference(
    "stopping", "min-delta",
    "The port's min_delta is {size} than Keras's.",
    "Set it to {keras}, in the units of Keras's metric.",
)
RESTORES_AT_LIMIT = _script_difference(
    "stopping", "restores-at-limit",
    "The port restores the best weights when the epochs run out. Keras up to 2.15 does so only "
    "after an early stop.",
    "Restore only after an early stop, or pass like='keras-2.15' to torch_side.EarlyStopping.",
)
OTHER_STOP_CONDITION = _script_difference(
    "stopping", "other-condition",
    "The port's training ends after epoch {epoch}, on values at which Keras's callbacks go on.",
    "Leave the loop only where Keras does.",
)
TRAINER_NAN_STOP = _script_difference(
    "stopping", "nan-stops",
    "The port's trainer stops at the first NaN. In Keras it is an epoch without improvement.",
    "Pass check_finite=False to Lightning's EarlyStopping, or use TerminateOnNaN in Keras too.",
    is_default=True,
)
NO_RESTORE = _script_difference(
    "stopping", "no-restore",
    "The Keras script goes on with its best weights, and the port never loads any back.",
    "At each new best, save `copy.deepcopy({step_model}.state_dict())` or a file. After the loop, "
    "load it with `{step_model}.load_state_dict`. torch_side.EarlyStopping does both with "
    "restore_best_weights=True.",
)
LOADS_OTHER_WEIGHTS = _script_difference(
    "stopping", "loads-other-weights",
    "The port saves the best weights to a file, but loads the last epoch's.",
    "Write a file at each new best of the monitored metric, and load that one.",
)
SAVED_WEIGHTS = _script_difference(
    "stopping", "saved-weights",
    "None of the port's files has the weights that the Keras script saves.",
    "Save when the metric is the best so far, or after the best weights are loaded back.",
)
SWAPPED_FILES = _script_difference(
    "stopping", "saved-weights",
    "Two of the port's files are named as Keras's are, and each has the other's weights.",
    "Swap their names.",
)
EVALUATED_WEIGHTS = _script_difference(
    "stopping", "evaluated-weights",
    "After the training, the two scripts evaluate the weights of different epochs.",
    "Load the weights that Keras evaluates before this line.",
)
TESTS_IN_TRAINING_MODE = _script_difference(
    "stopping", "test-mode",
    "After the training, the port runs its model only in training mode, with dropout or batch "
    "statistics.",
    "Call eval() on the model before this line.",
)
OTHER_WEIGHTS_TOO = _script_limit(
    "stopping", "other-weights-too",
    "The port has Keras's weights, but in the end it {does} those of another epoch. We cannot "
    "tell whether that is meant.",
    "Use the kept weights on this line. If it is there only to compare or to resume, accept this "
    "finding.",
)
LEAKED_BEST = _script_difference(
    "stopping", "leaked-state",
    "The port's stopper or scheduler still has the state of an earlier training, such as its "
    "best value. Keras starts anew.",
    "Create the stopper and the scheduler, and reset the best value and the counter, before each "
    "training.",
)
KERAS_KEEPS_BEST = _script_difference(
    "stopping", "shared-callback",
    "Keras's {callbacks} keeps its best value from an earlier call of fit. The port starts anew.",
    "Create new callbacks for each call of fit, or keep the best value in the port too.",
)
CONTINUED_EPOCH = _script_difference(
    "stopping", "continued-weights",
    "The next training starts from the weights of another epoch than in Keras.",
    "Before the next training, load the weights of the epoch that Keras continues from.",
)
KERAS_WEIGHTS = _script_limit(
    "stopping", "keras-weights",
    "We cannot tell which epoch's weights the Keras script goes on with: {reason}.",
    "Check by eye that the port keeps the same epoch, and accept this finding.",
)
CHANGED_AFTERWARDS = _script_limit(
    "stopping", "changed-afterwards",
    "After the training, the port evaluates only weights that no epoch had, such as pruned, "
    "averaged or untrained ones. We cannot compare those with Keras's.",
    "Check that the Keras script does the same to its weights, and accept this finding.",
)
STOPPING_UNKNOWN = _script_difference(
    "stopping", "unknown",
    "On this made-up curve, the port stops at another epoch or keeps other weights than Keras.",
    "Trace the port's loop by hand on these values, or use torch_side.EarlyStopping.",
)
TOO_SLOW = _script_limit(
    "stopping", "not-followed",
    "Even without the model's work, running the scripts up to their early stop takes too long.",
    "Pass --full, which has no step budget.",
)
UNCOMPARED_STEP = _script_limit(
    "stopping", "uncompared-step",
    "On this made-up curve, the port's step changes in epoch {epoch}. That never happened in the "
    "training, so the new step was not compared with Keras.",
    "Check that Keras's step changes in the same way, and accept this finding.",
)
UNCOVERED_BRANCH = _script_limit(
    "stopping", "uncovered-branch",
    "`{condition}` was never {outcome} where we could compare with Keras. It may be in another "
    "run, and the training would then change.",
    "If Keras does not do the same, remove the branch or make it raise. Otherwise accept this "
    "finding.",
)
SIMULATION_FAILED = _script_limit(
    "stopping", "rehearsal",
    "On a made-up curve, the port {what}.",
    "Test its stopper with parity.check_stopper.",
)
