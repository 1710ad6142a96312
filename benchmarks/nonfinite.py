"""Times what the default checks for NaN and infinity add to a training step, on two ranks."""

import argparse

from harness import duration, print_table, report, run_job, time_interleaved, verdict

MODES = ("warn", "repair")  # The first checks only what a snapshot reads anyway.


def cases() -> dict:
    """Return each case's functions that make its model and its loss, and its optimizer."""
    import language_model
    import torch
    import training

    def classify(batch: int):
        inputs, labels = torch.randn(batch, 1024), torch.randint(10, (batch,))
        return lambda model: torch.nn.functional.cross_entropy(model(inputs), labels)

    def convolutions():
        layers = [torch.nn.Conv2d(3, 32, 3)]
        for _ in range(16):
            layers += [torch.nn.BatchNorm2d(32), torch.nn.Conv2d(32, 32, 3, padding=1)]
        return torch.nn.Sequential(*layers)

    text = torch.randint(language_model.VOCABULARY, (4, language_model.CONTEXT + 1))
    transformer = language_model.small_transformer
    images, adamw = torch.randn(8, 3, 18, 18), torch.optim.AdamW
    return {
        "Transformer, 0.4M, AdamW": (transformer, lambda model: model(text), adamw),
        "16 layers with BatchNorm, SGD": (convolutions, lambda x: x(images).mean(), training.sgd),
        "MLP, 4M, batch 256, SGD": (training.make_model, classify(256), training.sgd),
        "MLP, 4M, batch 32, AdamW": (training.make_model, classify(32), adamw),
        "MLP, 4M, batch 32, SGD": (training.make_model, classify(32), training.sgd),
    }


def worker(repeats: int) -> None:
    import bluefog_lite as bf

    def stepper(model, loss_of, make_optimizer, mode):
        optimizer = bf.DistributedOptimizer(
            make_optimizer(model.parameters()), model, on_nonfinite=mode
        )

        def step() -> None:
            optimizer.zero_grad()
            loss_of(model).backward()
            optimizer.step()

        return step

    bf.init()
    found = {}
    for name, (make_model, *rest) in cases().items():
        contenders = {mode: stepper(make_model(), *rest, mode) for mode in MODES}
        found[name] = list(time_interleaved(contenders, repeats).values())
    report(found)


def main(repeats: int) -> None:
    rows = []
    for name, (without, checked) in run_job(2, __file__, f"--repeats={repeats}").items():
        cost = checked / without - 1
        times = duration(without), duration(checked), f"{cost:+.1%}"
        rows.append([name, *times, "under 3%", verdict(cost < 0.03)])
    print_table(["A step", '`"warn"`', '`"repair"`, the default', "Cost", "Target", ""], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=61)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    (worker if arguments.worker else main)(arguments.repeats)
