"""Layouts of per-epoch validation loss output seen in public training scripts."""


def _derive_acc(loss):
    """Return a synthetic accuracy in (0, 1] that increases as `loss` decreases."""
    return 1 / (1 + 0.4 * abs(loss))


def _format_long(loss):
    """Format `loss` with the trailing digits of an unrounded float."""
    return f"{loss:.3f}0000214576721"


def _select_if_best(epoch, text, default=""):
    """Return `text` for epochs 1 to 3, which simulate a new best value, else `default`."""
    return text if epoch <= 3 else default


def _format_time(epoch, second=0):
    return (
        f"2024-03-09 {10 + epoch // 60 % 14}:{epoch % 60:02d}:{second:02d},{epoch * 137 % 1000:03d}"
    )


def _format_progress_bar(label, n, postfix=""):
    return (
        f"\r{label}:   0%|          | 0/{n} [00:00<?, ?it/s]"
        f"\r{label}: 100%|██████████| {n}/{n} [00:{n // 10:02d}<00:00, 10.00it/s{postfix}]\n"
    )


STYLES = {
    "epoch heading then one metric a line": lambda epoch, train, val: (
        f"\nEpoch {epoch}/20\nTrain Loss: {train:.4f}\nValidation Loss: {val:.4f}\n"
        f"Validation Accuracy: {100 * _derive_acc(val):.2f}%\n\n"
    ),
    "raw tensors and batch lines then double tabs": lambda epoch, train, val: (
        "".join(f"tensor({train + i / 200:.4f}, grad_fn=<MeanBackward0>)\n" for i in range(10))
        + f"[{epoch}, {10:5d}] loss: {train + 0.022:.3f}\n"
        f"Epoch {epoch} \t\t Training Loss: {_format_long(train)} \t\t Validation Loss: "
        f"{_format_long(val)}\n"
    ),
    "emoji and bold marks with spread and progress bars": lambda epoch, train, val: (
        f"\n--- Epoch {epoch}/20 ---\n"
        + _format_progress_bar("Train", 120, f", Loss: {train:.4f} ± {train / 9:.4f}")
        + f"📈 **Train Loss:** {train:.4f} ± {train / 9:.4f}\n"
        + _format_progress_bar("Validation", 30, f", Loss: {val:.4f} ± {val / 8:.4f}")
        + f"📈 **Validation Loss:** {val:.4f} ± {val / 8:.4f}\n"
        + _select_if_best(epoch, f"🎉 New best validation loss: {val:.4f}. Saving model...\n")
    ),
    "commas then a model saved sentence": lambda epoch, train, val: (
        f"Epoch {epoch}/20, Train Loss: {train:.4f}, Val Loss: {val:.4f}\n"
        + _select_if_best(epoch, f"Model saved at epoch {epoch} with validation loss: {val:.4f}\n")
    ),
    "sample progress then val set average": lambda epoch, train, val: (
        "".join(
            f"Train Epoch: {epoch} [{i * 640}/1920 ({100 * i / 3:.0f}%)]\t\t"
            f"Loss: {train + 0.03 * (1 - i):.3f}\n"
            for i in range(3)
        )
        + f"Val set: Average loss: {val:.4f}, "
        f"Accuracy: {500 * _derive_acc(val):.0f}/500 ({100 * _derive_acc(val):.0f}%)\n\n"
    ),
    "carriage return progress with rules and overlap score": lambda epoch, train, val: (
        f"\rTrain Epoch: {epoch} | [40/80 (50%)] |  Loss: {train + 0.02:.6f} | Time: 0m 9s (- 0m "
        "9s)  "
        f"\rTrain Epoch: {epoch} | [80/80 (100%)] |  Loss: {train:.6f} | Time: 0m 18s (- 0m 0s)  "
        f"\nTime: 0m 18s (- 0m 0s) | Total loss: {train:.4f}\n{'-' * 60}\n"
        "\rVal: [0/80 (0%)]\rVal: [40/80 (50%)]"
        f"\nVal set: Average loss: {val:.4f} | Accuracy: {81920 * _derive_acc(val):.0f}/81920 "
        f"({100 * _derive_acc(val):.0f}%) | Mean IOU: {0.8 * _derive_acc(val):.4f}  \n{'-' * 60}\n"
    ),
    "long logging prefix with eval set and valset": lambda epoch, train, val: (
        f"[{_format_time(epoch)}] [p4182] [train.py:51] [INFO] total iteration is 10\n"
        f"[{_format_time(epoch, 2)}] [p4182] [train.py:70] [INFO] "
        f"epoch: {epoch}, iteration: 0, train loss: {train * 0.4:.4f}\n"
        f"[{_format_time(epoch, 31)}] [p4182] [train.py:28] [INFO] Save checkpoint to "
        f"out/epoch_{epoch}.pth\n"
        f"===> Evaluate:\nEval set: Average loss: {val:.4f} nme: {val / 9:.4f}\n"
        f"[{_format_time(epoch, 40)}] [p4182] [train.py:204] [INFO] epoch: {epoch}, "
        f"weighted_train_loss: {train * 0.38:.4f}, trainset loss: {train:.4f}  "
        f"valset loss: {val:.4f}  best val nme: {val / 9:.4f}\n \n"
    ),
    "task name with dev loss and perplexity": lambda epoch, train, val: (
        f"Epoch: {epoch:03d} summary Train loss: {train:.4f}\n"
        f"Epoch: {epoch:03d}, summary dev loss {val:.4f}, perplexity {2.71828**val:.4f}\n"
    ),
    "table with one header and separate dev rows": lambda epoch, train, val: (
        (
            f"{'Time':>10}{'Epoch':>8}{'Iteration':>11}{'Progress':>11}{'%Epoch':>8}"
            f"{'Loss':>11}{'Dev/Loss':>11}{'Accuracy':>13}{'Dev/Acc':>13}"
            f"{'F1_Micro':>11}{'Dev/Micro':>13}{'F1_Macro':>11}{'Dev/Macro':>13}\n"
            if epoch == 1
            else ""
        )
        + f"   0:{epoch - 1:02d}:41 {epoch - 1:7d} {200 * epoch:10d}   200/200     100% "
        f"{train:10.6f}"
        f"{_derive_acc(train):24.6f}{0.9 * _derive_acc(train):24.6f}"
        f"{0.7 * _derive_acc(train):24.6f}\n"
        f"   0:{epoch - 1:02d}:58 {epoch - 1:7d} {200 * epoch:10d}   200/200      100{val:22.6f}"
        f"{_derive_acc(val):26.6f}{0.9 * _derive_acc(val):24.6f}{0.7 * _derive_acc(val):24.6f}\n"
    ),
    "indented lines with a weights line": lambda epoch, train, val: (
        f"\nEpoch {epoch}/20\n  Train Loss: {train:.4f}\n"
        f"  Val Loss: {val:.4f}, Fmax: {0.7 * _derive_acc(val):.4f}\n"
        f"  Weights: image={_derive_acc(train) / 2:.3f}, text={1 - _derive_acc(train) / 2:.3f}\n"
    ),
    "bracketed counter and pipes": lambda epoch, train, val: (
        f"Epoch [{epoch}/20] | Train Loss: {train:.4f} | Train Acc: {_derive_acc(train):.4f} | "
        f"Val Loss: {val:.4f} | Val Acc: {_derive_acc(val):.4f}\n"
    ),
    "epoch time then tabbed val with a full stop": lambda epoch, train, val: (
        f"Epoch: {epoch:02} | Epoch Time: 0m {31 + epoch % 5}s\n"
        f"\tTrain Loss: {train:.3f} | Train Acc: {100 * _derive_acc(train):.2f}%\n"
        f"\t Val. Loss: {val:.3f} |  Val. Acc: {100 * _derive_acc(val):.2f}%\n"
    ),
    "lower case keys with a padded epoch": lambda epoch, train, val: (
        f"epoch {epoch:03d} train_loss={train:.6f} valid_loss={val:.6f}\n"
    ),
    "best valid loss on its own line every epoch": lambda epoch, train, val: (
        f"Epoch: {epoch:02} | Time: 1m {12 + train:.2f}s\n\tTrain Loss: {train:.4f}\n"
        f"\tValid Loss: {val:.4f}\n\tBest Valid Loss: "
        f"{_select_if_best(epoch, val, val * 0.97):.4f}\n"
    ),
    "validation first and epoch average after": lambda epoch, train, val: (
        f"validation loss: {val:.4f}\nepoch {epoch} average loss: {train:.4f}\n"
    ),
    "long line of spaced equals with a missing comma": lambda epoch, train, val: (
        f"[{epoch:2d}/20] Epoch {epoch}: Train Loss = {train:.4f}, "
        f"Train Symbol Accuracy = {_derive_acc(train):.4f}, "
        f"Train Sentence Accuracy = {_derive_acc(train) / 2:.4f}, Train WER = "
        f"{1 - _derive_acc(train):.4f}, "
        f"Train Score = {0.6 * _derive_acc(train):.4f}Valid Loss = {val:.4f}, "
        f"Valid Symbol Accuracy = {_derive_acc(val):.4f}, "
        f"Valid Sentence Accuracy = {_derive_acc(val) / 2:.4f}, Valid WER = "
        f"{1 - _derive_acc(val):.4f}, "
        f"Valid Score = {0.6 * _derive_acc(val):.4f} lr = {5e-4 / epoch:.4e} (time elapsed "
        "00:04:17)\n"
    ),
    "padded counter with keys, rate and seconds": lambda epoch, train, val: (
        f"Epoch [{epoch:3d}/20] train_loss={train:.4f} train_acc={_derive_acc(train):.4f} | "
        f"val_loss={val:.4f} val_acc={_derive_acc(val):.4f} lr={1e-3 / epoch:.2e}  "
        f"{21 + train:.1f}s\n"
    ),
    "banner and a block of metrics": lambda epoch, train, val: (
        f"\n{'=' * 60}\nEVALUATION - Epoch {epoch}\n{'=' * 60}\nTRAINING METRICS:\n"
        f"   Train Loss: {train:.4f}\n   Val Loss: {val:.4f}\n"
        f"   Perplexity: {2.71828**val:.2f}\n   Learning Rate: {3e-4 / epoch:.2e}\n"
        f"GENERATION QUALITY:\n   Avg Length: {40 + epoch * 1.3:.1f} tokens\n"
        f"   Unique Token Ratio: {_derive_acc(val):.3f}\n"
    ),
    "timestamped logger between progress bars": lambda epoch, train, val: (
        f"[{_format_time(epoch)}][__main__][INFO] - Starting Epoch {epoch}/20\n"
        + _format_progress_bar(f"Train Epoch {epoch}", 250, f", loss={train * 0.96:.4f}")
        + f"[{_format_time(epoch, 25)}][__main__][INFO] - Epoch {epoch} Train Loss: {train:.4f}\n"
        + _format_progress_bar("Validation", 60)
        + f"[{_format_time(epoch, 31)}][__main__][INFO] - "
        f"Epoch {epoch} Val Loss: {val:.4f}, Val Accuracy: {_derive_acc(val):.4f}\n"
        + _select_if_best(
            epoch,
            f"[{_format_time(epoch, 32)}][__main__][INFO] - "
            f"New best model saved with accuracy: {_derive_acc(val):.4f}\n",
        )
    ),
    "bare losses with no epoch number": lambda epoch, train, val: (
        "".join(f"train loss:  {_format_long(train + offset)}\n" for offset in (0.04, 0.01, -0.02))
        + f"val_loss:  {_format_long(val)}\n"
    ),
    "end of epoch with loss slash error name": lambda epoch, train, val: (
        f"Evaluating model...\n{'-' * 89}\n| end of epoch {epoch:3d} | time: {48 + train:5.2f}s | "
        f"valid loss/mse {val:5.4f} | err {1 - _derive_acc(val):5.4f}\n{'-' * 89}\n"
        + _select_if_best(epoch, f"Best model with score {val:5.4f}\n")
    ),
    "two end of epoch lines with perplexity": lambda epoch, train, val: (
        f"{'-' * 89}\n| end of epoch {epoch:3d} | time: {7 + train:5.2f}s | "
        f"train loss {train:5.5f} | train ppl {2.71828**train:8.2f}\n"
        f"| end of epoch {epoch:3d} | time: {7 + train:5.2f}s | "
        f"valid loss {val:5.5f} | valid ppl {2.71828**val:8.2f}\n{'-' * 89}\n"
    ),
    "pipes then a count of epochs without improvement": lambda epoch, train, val: (
        f"Epoch {epoch}/20 | Train Loss: {train:.4f} | Val Loss: {val:.4f}\n"
        + _select_if_best(
            epoch,
            "Validation loss decreased. Saving model...\n",
            f"No improvement in validation loss for {epoch - 3} epoch(s).\n",
        )
    ),
    "spaced colons then a decreased message with an arrow": lambda epoch, train, val: (
        f"Epoch {epoch} \t Training Loss : {train:.6f} \t Validation Loss : {val:.6f}\n"
        + _select_if_best(
            epoch,
            f"Validation loss decreased ({float('inf') if epoch == 1 else val + 0.043:.6f} --> "
            f"{val:.6f}.) Saving model...\n",
        )
    ),
    "phase lines under a dashed heading from zero": lambda epoch, train, val: (
        f"Epoch {epoch - 1}/19\n{'-' * 10}\ntrain Loss: {train:.4f} Acc: {_derive_acc(train):.4f}\n"
        f"val Loss: {val:.4f} Acc: {_derive_acc(val):.4f}\n\n"
    ),
    "capital loss then train and valid": lambda epoch, train, val: (
        f"EPOCH {epoch}:\n  batch 1000 loss: {_format_long(train + 0.05)}\n"
        f"  batch 2000 loss: {_format_long(train)}\nLOSS train {_format_long(train)} valid "
        f"{_format_long(val)}\n"
    ),
    "one aligned row for each metric": lambda epoch, train, val: (
        f"EPOCH {epoch}:\nLOSS      train {_format_long(train)} valid {_format_long(val)}\n"
        f"PRECISION train {_derive_acc(train)} valid {_derive_acc(val)}\n"
        f"F1        train {0.95 * _derive_acc(train)} valid {0.95 * _derive_acc(val)}\n"
    ),
    "lower case with commas and spaced equals": lambda epoch, train, val: (
        f"epoch {epoch - 1}, train_loss = {train:.3f}, valid_loss = {val:.3f}\n"
    ),
    "root logger with a count of correct answers": lambda epoch, train, val: (
        f"INFO:root:Epoch {epoch - 1}: Train loss: {train:.3f} | Valid loss: {val:.3f} | "
        f"Acc: {100 * _derive_acc(val):.3f}% ({5000 * _derive_acc(val):.0f}/5000)\n"
    ),
    "totals then loss detail lines": lambda epoch, train, val: (
        f"Epoch: {epoch - 1}, Train loss: {train:.5f} \t Val loss: {val:.5f} \t "
        f"Val Acc: {_derive_acc(val):.5f}\ntrain loss detail: "
        + "   ".join(f"{train * fraction:.5f}" for fraction in (0.4, 0.3, 0.2, 0.07, 0.03))
        + "\nval loss detail:   "
        + "   ".join(f"{val * fraction:.5f}" for fraction in (0.4, 0.3, 0.2, 0.07, 0.03))
        + "\n"
    ),
    "plain loss then validation loss": lambda epoch, train, val: (
        f"epoch: {epoch - 1}, loss: {train:.5f}, validation loss: {val:.5f}\n"
    ),
    "dev keys with spaced equals and pipes": lambda epoch, train, val: (
        f"Epoch {epoch} : train_loss = {train:.4f} | dev_loss = {val:.4f} | dev_acc = "
        f"{_derive_acc(val):.4f}\n"
    ),
    "dev loss beside the best dev loss": lambda epoch, train, val: (
        f"{'-' * 89}\n| End of epoch {epoch:3d}/ 20 | dev loss {val:2.4f} "
        f"| best dev epoch {min(epoch, 3):2d} "
        f"| best dev loss {_select_if_best(epoch, val, val * 0.97):2.4f} \n{'-' * 89}\n"
    ),
    "aligned dev block with decoded samples": lambda epoch, train, val: (
        f"\nEpoch {epoch}/20 ({83 + train:.1f}s)\n  Train loss: {train:.4f}\n"
        f"  Dev loss:   {val:.4f}\n  Dev CER:    {100 - 100 * _derive_acc(val):.2f}%\n"
        f"\n  --- Decode samples (epoch {epoch}) ---\n  [clip_0042]\n"
        "    REF: the kettle is on\n    HYP: the ketle is on\n\n"
    ),
    "short epoch word and joined capitals": lambda epoch, train, val: (
        f"\nEp {epoch} | TrainLoss={train:.4f} | DevLoss={val:.4f} | "
        f"MacroF1={0.9 * _derive_acc(val):.4f} | "
        f"StdAcc={_derive_acc(val):.4f} | StrictAcc={0.8 * _derive_acc(val):.4f}\n"
    ),
    "rate first and a new best arrow": lambda epoch, train, val: (
        f"Epoch {epoch:03d} | LR: {1e-3 / epoch:.1e} | Train Loss: {train:.4f} | Val Loss: "
        f"{val:.4f} | "
        f"Val Err: {val * 2.3:.4f} mm{_select_if_best(epoch, '  <-- New Best!')}\n"
    ),
    "validation loss named as squared error": lambda epoch, train, val: (
        f"    Epoch {epoch}: Train Loss={train:.6f}, Val MSE={val:.6f}, Time={14 + train:.1f}s\n"
    ),
    "train and val without the word loss": lambda epoch, train, val: (
        f"Epoch {epoch}: Train={train:.5f}, Val={val:.5f}\n"
    ),
    "separate train and validation lines each with the epoch": lambda epoch, train, val: (
        f"Epoch: {epoch} \tTraining Loss: {train:.6f}\n"
        f"Epoch: {epoch} \tValidation Loss: {val:.6f}, Accuracy: {_derive_acc(val):6f}\n"
    ),
    "bare epoch number leading each line": lambda epoch, train, val: (
        f"{epoch - 1} Train loss: {train:.4f} Train Acc: {_derive_acc(train):.4f}\n"
        f"{epoch - 1} Val loss: {val:.4f} val Acc: {_derive_acc(val):.4f}\n"
        + _select_if_best(
            epoch, f"Train and val complete in {epoch * 47 // 60}m {epoch * 47 % 60}s\n"
        )
    ),
}
