"""Robust regression with the Huber loss and an L2 penalty."""

import numpy as np
import torch

torch.manual_seed(11)

rng = np.random.default_rng(11)
x = rng.uniform(0, 10, size=(230, 5))
y = np.sin(x[:, :1] / 2) + 0.3 * x[:, 1:2] + 0.4 * rng.standard_t(3, size=(230, 1))
mean, std = x[:170].mean(axis=0), x[:170].std(axis=0)
x = ((x - mean) / std).astype(np.float32)
y = y.astype(np.float32)
x_tr, y_tr = torch.tensor(x[:170]), torch.tensor(y[:170])
x_va, y_va = torch.tensor(x[170:]), torch.tensor(y[170:])

net = torch.nn.Sequential(torch.nn.Linear(5, 24), torch.nn.ELU(), torch.nn.Linear(24, 1))
for name, p in net.named_parameters():
    if name.endswith("weight"):
        torch.nn.init.xavier_uniform_(p)
    else:
        torch.nn.init.zeros_(p)


def huber(pred, target, delta=1.0):
    err = (pred - target).abs()
    return torch.where(err <= delta, 0.5 * err**2, delta * (err - 0.5 * delta)).mean()


def penalty():
    return 0.002 * (net[0].weight.pow(2).sum() + net[2].weight.pow(2).sum())


opt = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.8, nesterov=True)
bs = 32
best, best_epoch, best_weights = np.inf, 0, None

for ep in range(25):
    perm = torch.randperm(len(x_tr))
    for i in range(0, len(x_tr), bs):
        idx = perm[i : i + bs]
        loss = huber(net(x_tr[idx]), y_tr[idx]) + penalty()
        opt.zero_grad()
        loss.backward()
        opt.step()

    with torch.no_grad():
        val = float(huber(net(x_va), y_va) + penalty())
    print(ep, round(val, 4))

    if best - val > 0.005:
        best, best_epoch = val, ep
        best_weights = {k: v.clone() for k, v in net.state_dict().items()}
    elif ep - best_epoch >= 4:
        break

net.load_state_dict(best_weights)
print("MAE", (net(x_va) - y_va).abs().mean().item())
