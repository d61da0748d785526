"""Harmless operators: they insert code that only reads the state of the training.

A recipe maps each site to the code that is inserted there.
"""

from tests.mutation.conditions import draw_test, format_conditional
from tests.mutation.editor import NotApplicableError, format_block

MESSAGES = {
    "torch": [
        ("after_update", "f'epoch {epoch} step {step}: loss {loss.item():.4f}'"),
        ("after_loss", "'loss %.3f on %d samples' % (loss.item(), len(x))"),
        ("after_backward", "'step {}: loss {:.3f}'.format(step, float(loss.detach()))"),
        ("epoch_start", "f'Epoch {epoch}, learning rate {optimizer.param_groups[0][\"lr\"]:g}'"),
        ("after_validation", "f'epoch {epoch}: $metric {$metric:.4f}'"),
        ("after_validation", "'$metric: ' + str(round($metric, 3))"),
        ("epoch_end", "f'best {$best:.4f}, no improvement for {$wait} epochs'"),
    ],
    "keras": [
        ("after_update", "f'step {step}: loss {logs[\"loss\"]:.4f}'"),
        ("epoch_start", "f'Epoch {epoch + 1}'"),
        ("epoch_end", "f'epoch {epoch}: $metric {logs[\"$metric\"]:.4f}'"),
    ],
}
LOG_SINKS = (
    ("", "print({})"),
    ("", "print({}, flush=True)"),
    ("import sys", "sys.stderr.write({} + '\\n')"),
    ("import logging\nlogging.basicConfig(level=logging.INFO)", "logging.info({})"),
    ("import logging\nlogger = logging.getLogger(__name__)", "logger.warning({})"),
    ("import warnings", "warnings.warn({})"),
    ("messages = []", "messages.append({})"),
    ("", "with open('train.log', 'a') as log_file:\n    print({}, file=log_file)"),
    ("log_file = open('train.log', 'w')", "log_file.write({})\nlog_file.flush()"),
    ("import time\ndef log(text):\n    print(time.strftime('%X'), text)", "log({})"),
)
INVARIANTS = {
    "torch": [
        ("batch_start", "len(x) == len(y)"),
        ("batch_start", "x.shape[1] == 4 and x.dtype == torch.float32"),
        ("batch_start", "not torch.isnan(x).any()"),
        ("batch_start", "model.training"),
        ("after_loss", "torch.isfinite(loss)"),
        ("after_loss", "not math.isnan(loss.item())"),
        ("after_loss", "loss.item() < 1000.0"),
        ("after_loss", "output.shape[0] == y.shape[0]"),
        ("after_backward", "all(p.grad is not None for p in model.parameters())"),
        ("after_backward", "all(p.grad.isfinite().all() for p in model.parameters())"),
        ("epoch_start", "optimizer.param_groups[0]['lr'] > 0"),
        ("after_validation", "math.isfinite($metric)"),
        ("after_validation", "$metric >= 0"),
        ("setup", "len(x_train) > 0 and len(x_val) > 0"),
        ("teardown", "$best is not None"),
    ],
    "keras": [
        ("setup", "len(x_train) == len(y_train)"),
        ("setup", "model.count_params() < 1000"),
        ("after_update", "math.isfinite(logs['loss'])"),
        ("epoch_end", "'$metric' in logs"),
    ],
}
PROGRESS_RECIPES = {
    "torch": [
        {
            "module": "import time",
            "epoch_start": "started = time.time()",
            "after_validation": "print(f'{time.time() - started:.1f} s')",
        },
        {
            "module": "import time\ndurations = []",
            "batch_start": "started = time.perf_counter()",
            "after_update": "durations.append(time.perf_counter() - started)",
            "teardown": "print(sum(durations) / len(durations), 's per step')",
        },
        {
            "module": "from datetime import datetime",
            "setup": "started = datetime.now()",
            "teardown": "print('Trained in', datetime.now() - started)",
        },
        {
            "module": "from tqdm import tqdm",
            "before_steps": "progress = tqdm(desc=f'Epoch {epoch}')",
            "after_update": "progress.update()\nprogress.set_postfix(loss=loss.item())",
            "after_steps": "progress.close()",
        },
        {"after_update": "print('.', end='')", "after_steps": "print()"},
    ],
    "keras": [
        {
            "module": "import time",
            "setup": "started = time.time()",
            "teardown": "print(f'{time.time() - started:.1f} s')",
        },
        {"setup": "model.summary()"},
    ],
}
METRIC_RECIPES = {
    "torch": [
        {
            "before_steps": "running_loss, sample_count = 0.0, 0",
            "after_update": "running_loss += loss.item() * len(x)\nsample_count += len(x)",
            "after_steps": "print('train loss', running_loss / max(sample_count, 1))",
        },
        {
            "module": "import numpy as np",
            "before_steps": "losses = []",
            "after_loss": "losses.append(loss.item())",
            "after_steps": "print(np.mean(losses), min(losses), max(losses))",
        },
        {
            "module": "state = {'average': None}",
            "after_update": "if state['average'] is None:\n    state['average'] = loss.item()\n"
            "else:\n    state['average'] = 0.9 * state['average'] + 0.1 * loss.item()",
            "after_validation": "print('smoothed loss', state['average'])",
        },
        {"after_backward": "print(max(p.grad.abs().max().item() for p in model.parameters()))"},
        {"after_validation": "print(sum(p.detach().norm().item() for p in model.parameters()))"},
        {"after_validation": "with torch.no_grad():\n    print(model(x_val).std().item())"},
        {
            "setup": "lowest, lowest_epoch = float('inf'), None",
            "after_validation": "if $metric < lowest:\n    lowest, lowest_epoch = $metric, epoch",
            "teardown": "print('lowest $metric', lowest, 'in epoch', lowest_epoch)",
        },
        {
            "module": "import json",
            "setup": "history = {'epoch': [], '$metric': []}",
            "after_validation": "history['epoch'].append(epoch)\n"
            "history['$metric'].append($metric)",
            "teardown": "with open('history.json', 'w') as file:\n    json.dump(history, file)",
        },
        {
            "module": "import csv",
            "after_validation": "with open('history.csv', 'a', newline='') as file:\n"
            "    csv.writer(file).writerow([epoch, $metric])",
        },
    ],
    "keras": [
        {"teardown": "print(min(model.history.history['val_loss']), stopper.stopped_epoch)"},
        {"epoch_end": "print(sum(abs(weight).sum() for weight in self.model.get_weights()))"},
    ],
}
CHECKPOINT_STATEMENTS = (
    "torch.save(model.state_dict(), f'epoch_{epoch}.pt')",
    "torch.save(model.state_dict(), 'last.pt')",
    "torch.save({'epoch': epoch, 'model': model.state_dict(), "
    "'optimizer': optimizer.state_dict()}, 'resume.pt')",
)
KERAS_CALLBACKS = (
    "CSVLogger('history.csv')",
    "History()",
    "LambdaCallback(on_epoch_end=lambda epoch, logs: print(epoch, logs))",
    "ModelCheckpoint('epoch_{epoch}.weights.h5', save_weights_only=True)",
    "ModelCheckpoint('last.keras')",
)


def _choose_log_statement(editor):
    site, message = editor.choose_one(MESSAGES[editor.side])
    definitions, statement = editor.choose_one(LOG_SINKS)
    editor.insert_code("module", definitions)
    return site, statement.format(message)


def add_logging(editor):
    editor.insert_code(*_choose_log_statement(editor))


def add_conditional_logging(editor):
    site, statement = _choose_log_statement(editor)
    if editor.random.random() < 0.2:
        preparation, test = draw_test(editor, site)
        code = f"{preparation}marker = '*' if {test} else ' '\nprint(marker)\n{statement}"
    else:
        code = format_conditional(editor, site, statement)
    editor.insert_code(site, code)


def add_assertion(editor):
    site, invariant = editor.choose_one(INVARIANTS[editor.side])
    if "math." in invariant:
        editor.insert_code("module", "import math")
    violation = invariant[4:] if invariant.startswith("not ") else f"not ({invariant})"
    forms = [
        f"assert {invariant}",
        f"assert {invariant}, 'invalid training state'",
        f"if {violation}:\n    raise ValueError('invalid training state')",
        f"if {violation}:\n    print('Aborting')\n    raise RuntimeError('invalid training state')",
    ]
    editor.insert_code(site, editor.choose_one(forms))


def add_progress(editor):
    editor.insert_sections(editor.choose_one(PROGRESS_RECIPES[editor.side]))


def add_metric(editor):
    editor.insert_sections(editor.choose_one(METRIC_RECIPES[editor.side]))


def add_periodic_checkpoint(editor):
    period = editor.random.randint(1, 5)
    counter = editor.choose_one(["epoch", "(epoch + 1)"])
    code = editor.choose_one(CHECKPOINT_STATEMENTS)
    if period > 1:
        code = format_block(f"if {counter} % {period} == 0", code)
    editor.insert_code(editor.choose_one(["after_validation", "epoch_end"]), code)


def add_logging_callback(editor):
    editor.add_callback(f"keras.callbacks.{editor.choose_one(KERAS_CALLBACKS)}")


def add_compiled_metric(editor):
    is_regression = "'regression'" in editor.render_source()
    metrics = ["mae", "mape"] if is_regression else ["accuracy", "acc"]
    if editor.pair.metric == "val_accuracy":
        raise NotApplicableError
    editor.set_argument("model.compile", "metrics", repr([editor.choose_one(metrics)]))


def change_verbosity(editor):
    function_name = editor.choose_one(["model.fit", "keras.callbacks.EarlyStopping"])
    editor.set_argument(function_name, "verbose", editor.choose_one(["0", "1", "2"]))
