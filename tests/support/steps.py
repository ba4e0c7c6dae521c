"""Steps of a user's own, each with the plain whole-batch loop that it must equal. A set is one batch."""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import default_collate

BATCH, STEPS, RATE, CLIP = 8, 3, 0.05, 1.0
CONFIG = {
    "optim.clip_norm": CLIP,
    "schedule.name": "constant",
    "train": {"steps": STEPS, "batch_size": BATCH},
    "backend": {"precision": "fp32", "device": "cpu", "timeout_seconds": 60},
    "log": {"every_steps": 1, "report": False},
}


def sgd(model):
    return torch.optim.SGD([one for one in model.parameters() if one.requires_grad], RATE, 0.9, weight_decay=0.01)


def adam(model):
    return torch.optim.Adam(model.parameters(), RATE / 10, eps=1e-3)


def mlp(*widths):
    return nn.Sequential(nn.Linear(*widths[:2]), nn.Tanh(), nn.Linear(*widths[1:]))


def preference():
    def scores(model, ids):
        chances = model(ids[:, :-1]).log_softmax(2).gather(2, ids[:, 1:, None])[..., 0]
        return (chances * (ids[:, 1:] != 0)).sum(1)

    def step(model, batch):
        gains = [scores(model["policy"], ids) - scores(model["reference"], ids) for ids in batch.values()]
        return {"loss": -functional.logsigmoid(gains[0] - gains[1]), "margin": gains[0] - gains[1]}

    def sentence(length):
        return functional.pad(torch.randint(1, 12, (length,)), (0, 9 - length))

    policy, reference = (nn.Sequential(nn.Embedding(12, 6), mlp(6, 7, 12)) for _ in range(2))
    model = nn.ModuleDict({"policy": policy, "reference": reference.requires_grad_(False).eval()})
    rows = [{"chosen": sentence(2 + n), "rejected": sentence(9 - n)} for n in range(BATCH)]
    return {"model": model, "train_data": rows, "step": step, "optimizer": sgd}


class Towers(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.query, self.passage, self.drop = mlp(5, 7, 4), mlp(6, 7, 4), nn.Dropout(dropout)
        self.log_scale = nn.Parameter(torch.tensor(0.5))


def embed(model, batch):
    query, passage = model.query(model.drop(batch[0])), model.passage(batch[1])
    return {"query": query, "passage": passage, "scale": model.log_scale.exp().expand(len(query))}


def info_nce(outputs):
    scores = outputs["scale"][:, None] * outputs["query"] @ outputs["passage"].T
    wanted = torch.arange(len(scores), device=scores.device)
    return {"loss": functional.cross_entropy(scores, wanted), "found": scores.argmax(1) == wanted}


def contrastive(dropout=0.0):
    rows = list(zip(torch.randn(BATCH, 5), torch.randn(BATCH, 6), strict=True))
    return {"model": Towers(dropout), "train_data": rows, "step": embed, "batch_loss": info_nce, "optimizer": sgd}


def gan(penalty=False, width=7):
    def critic(model, batch):
        real = batch["real"].detach().requires_grad_(penalty)
        scores = model["critic"](real)
        losses = {
            "real": functional.softplus(-scores),
            "fake": functional.softplus(model["critic"](model["generator"](batch["noise"]))),
        }
        if penalty:
            losses["penalty"] = torch.autograd.grad(scores.sum(), real, create_graph=True)[0].square().sum(1)
        return {"loss": losses, "real_score": scores}

    def generator(model, batch):
        return functional.softplus(-model["critic"](model["generator"](batch["noise"]))).mean()

    return {
        "model": nn.ModuleDict({"generator": mlp(3, width, 2), "critic": mlp(2, width, 1)}),
        "train_data": [{"real": torch.randn(2) + 2, "noise": torch.randn(3)} for _ in range(BATCH)],
        "step": {"critic": critic, "generator": generator},
        "optimizer": lambda model: {"critic": adam(model["critic"]), "generator": sgd(model["generator"])},
    }


def two_means(counted=False):
    """One mean is over the tokens that are not padding, and the other over the samples that have a class."""

    def step(model, batch):
        hidden, mask = model["body"](batch["values"]), batch["mask"]
        errors = (model["value"](hidden)[..., 0] - batch["values"].sum(2)).square()
        classes = functional.cross_entropy(model["class"](hidden[:, 0]), batch["label"])
        means = {
            "values": (errors * mask).sum() / mask.sum(),
            "classes": classes,
        }
        return {"loss": means}

    rows = [
        {"values": torch.randn(9, 3), "mask": torch.arange(9) <= n, "label": n % 3 if n % 4 else -100}
        for n in range(BATCH)
    ]
    model = nn.ModuleDict({"body": mlp(3, 5, 5), "value": nn.Linear(5, 1), "class": nn.Linear(5, 3)})
    count = (lambda batch: {"values": batch["mask"].sum(), "classes": (batch["label"] >= 0).sum()}) if counted else None
    return {"model": model, "train_data": rows, "step": step, "count": count, "optimizer": sgd}


class Experts(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate, self.experts = nn.Linear(6, 12), nn.ModuleList(mlp(6, width, 6) for _ in range(12))

    def forward(self, x):
        weights, chosen = self.gate(x).softmax(1).max(1)
        return torch.stack([self.experts[e](row) for e, row in zip(chosen.tolist(), x, strict=True)]) * weights[:, None]


def points(model, **objects):
    rows = list(zip(torch.randn(BATCH, 6) * 2, torch.arange(BATCH) % 3, strict=True))
    return {"model": model, "train_data": rows, "optimizer": sgd} | objects


def experts(width=3):
    def adamw(model):
        return torch.optim.AdamW(model.parameters(), RATE, eps=1e-3, weight_decay=0.1)

    return points(nn.Sequential(nn.Linear(6, 6), Experts(width), Experts(width), nn.Linear(6, 3)), optimizer=adamw)


def made(name, **arguments):
    torch.manual_seed(0)
    return globals()[name](**arguments)


def total(returned):
    loss = returned["loss"] if hasattr(returned, "keys") else returned
    return sum(one.mean() for one in loss.values()) if isinstance(loss, dict) else loss.mean()


def plain_loop(objects, clip=CLIP):
    """Returns the weights at the end, and each step's loss."""
    model, losses = objects["model"], []
    batch, optimizers = objects.get("collate", default_collate)(objects["train_data"]), objects["optimizer"](model)
    loss = objects.get("loss", functional.cross_entropy)
    step = objects.get("step") or (
        lambda _, pair: model(**pair) if hasattr(pair, "keys") else loss(model(pair[0]), pair[1])
    )
    phases = [(step[name], optimizers[name]) for name in step] if isinstance(step, dict) else [(step, optimizers)]
    for _ in range(STEPS):
        losses.append(0.0)
        for function, optimizer in phases:
            model.zero_grad()
            (value := total(objects.get("batch_loss", lambda same: same)(function(model, batch)))).backward()
            nn.utils.clip_grad_norm_([one for group in optimizer.param_groups for one in group["params"]], clip)
            optimizer.step()
            losses[-1] += value.item()
    return model.state_dict(), losses
