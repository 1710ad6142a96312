"""Trains an image classifier by gossip, and plots loss, accuracy and consensus distance.

    bfrun -np 4 python examples/train_classifier.py --label-skew 0.9

It needs the extra [examples]. The default data comes with scikit-learn. The others are downloaded
through torchvision, the extra [vision].
"""

import argparse
import csv
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, TensorDataset
from tqdm import tqdm

import bluefog_lite as bf

CLASSES = 10


def parse_arguments(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--dataset", choices=["digits", "mnist", "cifar10"], default="digits")
    add("--model", choices=["mlp", "lenet", "vgg11"], default="mlp")
    add("--algorithm", default="awc", help="any that bf.DistributedOptimizer takes")
    add("--compression", help="bf16, fp16, int8, topk:0.01 or sign")
    add("--topology", help="a name or a file; by default one that suits the algorithm")
    add("--batch-size", type=int, default=16, help="on each rank")
    add("--epochs", type=int, default=30)
    add("--lr", type=float, default=0.05)
    add("--seed", type=int, default=0)
    add("--label-skew", type=float, default=0.0, help="the share of images dealt by label, 0 to 1")
    add("--resume", action="store_true", help="go on from the checkpoint in --output")
    add("--output", type=Path, default=Path("classifier_run"), help="for log, plot and checkpoint")
    add("--data-dir", type=Path, default=Path("data"))
    arguments = parser.parse_args(words)
    if not 0 <= arguments.label_skew <= 1:
        parser.error("--label-skew must be from 0 to 1")
    return arguments


def load_data(name: str, folder: Path) -> tuple[TensorDataset, TensorDataset]:
    """The training set and the test set, as images from 0 to 1 and labels."""
    if name == "digits":
        from sklearn.datasets import load_digits

        digits = load_digits()
        images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
        labels, is_test = torch.tensor(digits.target), torch.arange(len(images)) % 5 == 0
        return tuple(TensorDataset(images[part], labels[part]) for part in (~is_test, is_test))
    try:
        from torchvision import datasets
    except ImportError:
        raise SystemExit(f"--dataset {name} needs torchvision: pip install '.[vision]'") from None
    source = datasets.MNIST if name == "mnist" else datasets.CIFAR10
    if bf.local_rank() == 0:
        source(folder, download=True)
    bf.barrier()
    sets = []
    for part in (source(folder, train=True), source(folder, train=False)):
        images = torch.as_tensor(part.data)
        images = images[:, None] if images.dim() == 3 else images.permute(0, 3, 1, 2)
        sets.append(TensorDataset(images / 255, torch.as_tensor(part.targets)))
    return tuple(sets)


def skewed(data: TensorDataset, skew: float, seed: int) -> Dataset:
    """Reorders the data, so that every size()-th image makes a shard that favours a few labels."""
    generator, labels = torch.Generator().manual_seed(seed), data.tensors[1]
    shuffled = torch.randperm(len(labels), generator=generator)
    by_label, at_random = shuffled.tensor_split([round(skew * len(labels))])
    by_label = by_label[labels[by_label].argsort(stable=True)]
    pairs = zip(by_label.tensor_split(bf.size()), at_random.tensor_split(bf.size()), strict=True)
    shards = [torch.cat(pair) for pair in pairs]
    length = min(map(len, shards))
    columns = [shard[torch.randperm(len(shard), generator=generator)[:length]] for shard in shards]
    return TensorDataset(*data[torch.stack(columns, dim=1).flatten()])


def make_model(name: str, channels: int, side: int) -> nn.Module:
    if name == "mlp":
        hidden = [nn.Linear(channels * side * side, 128), nn.ReLU()]
        return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(128, CLASSES))
    layers: list[nn.Module] = [nn.Upsample(32, mode="bilinear")]
    if name == "lenet":
        for width in (6, 16):
            layers += [nn.Conv2d(channels, width, 5), nn.ReLU(), nn.MaxPool2d(2)]
            channels = width
        head = [
            nn.Linear(400, 120),
            nn.ReLU(),
            nn.Linear(120, 84),
            nn.ReLU(),
            nn.Linear(84, CLASSES),
        ]
        return nn.Sequential(*layers, nn.Flatten(), *head)
    for stage in ([64], [128], [256, 256], [512, 512], [512, 512]):
        for width in stage:
            layers += [nn.Conv2d(channels, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()]
            channels = width
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, CLASSES))


def train_epoch(model, optimizer, data: Dataset, arguments, epoch: int, device) -> float:
    """The mean loss over all ranks."""
    if arguments.label_skew:  # the same shards in every epoch, each in a new order
        shard = torch.tensor(list(DistributedSampler(data, bf.size(), bf.rank(), shuffle=False)))
        generator = torch.Generator().manual_seed(arguments.seed + epoch)
        sampler = shard[torch.randperm(len(shard), generator=generator)].tolist()
    else:
        sampler = DistributedSampler(data, bf.size(), bf.rank(), seed=arguments.seed)
        sampler.set_epoch(epoch)
    losses = []
    for images, labels in DataLoader(data, arguments.batch_size, sampler=sampler):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return bf.allreduce(torch.stack(losses).mean()).item()


@torch.no_grad()
def accuracy_of_the_mean(model: nn.Module, data: TensorDataset, device) -> float:
    images, labels = (each[bf.rank() :: bf.size()].to(device) for each in data.tensors)
    with bf.averaged(model.eval()):
        guesses = torch.cat([model(batch).argmax(1) for batch in images.split(256)])
    model.train()
    return bf.allreduce((guesses == labels).sum(), average=False).item() / len(data)


def save_log_and_plot(log: list[dict], folder: Path, title: str) -> None:
    from matplotlib.figure import Figure

    with (folder / "log.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, log[0])
        writer.writeheader()
        writer.writerows(log)
    figure = Figure(figsize=(11, 3.5), layout="constrained")
    figure.suptitle(title)
    labels = {
        "loss": "training loss",
        "accuracy": "test accuracy of the averaged model",
        "distance": "consensus distance",
    }
    for axes, (key, label) in zip(figure.subplots(1, 3), labels.items(), strict=True):
        axes.plot([row["epoch"] for row in log], [row[key] for row in log])
        axes.set(xlabel="epoch", ylabel=label, yscale="log" if key == "loss" else "linear")
        axes.grid(alpha=0.3)
    figure.savefig(folder / "plot.png", dpi=120)


def main() -> None:
    arguments = parse_arguments()
    bf.init()
    device = bf.device()
    training, test = load_data(arguments.dataset, arguments.data_dir)
    if arguments.label_skew:
        training = skewed(training, arguments.label_skew, arguments.seed)
    torch.manual_seed(arguments.seed + bf.rank())
    model = make_model(arguments.model, *test[0][0].shape[:2]).to(device)

    optimizer = torch.optim.SGD(model.parameters(), lr=arguments.lr, momentum=0.9)
    optimizer = bf.DistributedOptimizer(
        optimizer,
        model,
        algorithm=arguments.algorithm,
        topology=arguments.topology,
        compression=arguments.compression,
    )

    checkpoint = arguments.output / "checkpoint"
    log = bf.load_checkpoint(checkpoint, model, optimizer)["log"] if arguments.resume else []
    epochs = range(len(log), arguments.epochs)
    bar = tqdm(
        epochs, initial=len(log), total=arguments.epochs, unit="epoch", disable=bf.rank() > 0
    )
    for epoch in bar:
        loss = train_epoch(model, optimizer, training, arguments, epoch, device)
        accuracy, distance = accuracy_of_the_mean(model, test, device), bf.consensus_distance(model)
        log.append({"epoch": epoch + 1, "loss": loss, "accuracy": accuracy, "distance": distance})
        bar.set_postfix(loss=loss, accuracy=accuracy)
        bf.save_checkpoint(checkpoint, model, optimizer, log=log)
    if bf.rank() == 0 and log:
        title = (
            f"{arguments.model} on {arguments.dataset}: {arguments.algorithm}, {bf.size()} ranks"
        )
        save_log_and_plot(log, arguments.output, title)
        print(f"accuracy {log[-1]['accuracy']:.1%}; log.csv and plot.png are in {arguments.output}")


if __name__ == "__main__":
    main()
